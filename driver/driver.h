// Works a job that was started with --serve, from any one process. proto/driver.proto explains each call.

#ifndef SLUICE_DRIVER_DRIVER_H_
#define SLUICE_DRIVER_DRIVER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/comm/value.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/pass_options.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

struct DriverOptions {
  // The job's output folder, whose job.json has the address and the token. It is read again after a lost connection.
  std::filesystem::path folder;
  // HOST:PORT and the token, in place of that file's. Without a folder, the token defaults to SLUICE_TOKEN.
  std::string address;
  std::string token;
  // How long a call keeps trying to reach a job that has not started, or does not answer. A call that the job is
  // working on may take any time, since the job has its own timeouts.
  absl::Duration patience = absl::Minutes(1);
  // For a job with mutual TLS, in place of those that job.json names.
  TlsFiles tls;
};

// Samples lie along the first dimension of every tensor. For a language model, all three are [samples, length].
struct Samples {
  Value input;
  Value target;
  // Optional factors on the targets' losses.
  at::Tensor weights;
};

struct DriverBatch {
  // They may differ in shape.
  std::vector<Samples> entries;
  // Into how many each entry is cut, at most. 0: the job's number, shared among the entries.
  int microbatches = 0;
};

// For one thread. A call whose connection breaks is sent again, and never runs twice. A refusal leaves the job running.
// kAborted means that the job has failed. kDataLoss means that it was restarted and the weights have rolled back, and
// kUnavailable that it was out of reach for too long, so that the call may or may not have run. After those two, every
// call fails, and a new driver's steps() tells where the job stands.
class Driver {
 public:
  struct Parameter {
    std::string name;
    std::vector<int64_t> shape;
    bool trainable = true;
  };

  struct Evaluation {
    Losses losses;
    // One for each entry.
    std::vector<Value> outputs;
  };

  // Takes over from any earlier driver, whose gradients since the last step are forgotten.
  static absl::StatusOr<std::unique_ptr<Driver>> Connect(DriverOptions options);

  // The job goes on.
  virtual ~Driver() = default;

  // With the buffers.
  virtual const std::vector<Parameter>& parameters() const = 0;
  // How many the weights have taken.
  virtual int64_t steps() const = 0;

  // `shard` is the job's, whatever it is here, and `torch` cannot be used.
  virtual absl::Status InitOptimizer(const OptimizerOptions& options) = 0;
  virtual absl::Status SetLearningRate(double lr) = 0;

  virtual absl::StatusOr<Losses> ForwardBackward(const DriverBatch& batch, const BackwardOptions& options) = 0;
  absl::StatusOr<Losses> ForwardBackward(const Samples& samples, const BackwardOptions& options = {}) {
    return ForwardBackward(DriverBatch{{samples}}, options);
  }

  virtual absl::StatusOr<Evaluation> Forward(const DriverBatch& batch, const ForwardOptions& options) = 0;
  absl::StatusOr<Evaluation> Forward(const Samples& samples, const ForwardOptions& options = {}) {
    return Forward(DriverBatch{{samples}}, options);
  }

  virtual absl::StatusOr<StepResult> Step() = 0;
  virtual absl::Status ZeroGradients() = 0;

  virtual absl::StatusOr<at::Tensor> FetchParameter(const std::string& name) = 0;
  virtual absl::StatusOr<at::Tensor> FetchGradient(const std::string& name) = 0;

  // To and from the job's output folder. Without `step`, the newest whole checkpoint is loaded.
  virtual absl::Status Save() = 0;
  virtual absl::Status Load(std::optional<int64_t> step) = 0;
  absl::Status Load() { return Load(std::nullopt); }
  // The job writes its model, and ends.
  virtual absl::Status Finish() = 0;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_DRIVER_H_
