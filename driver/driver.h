// The C++ client that controls a job started with --serve, from any one process. proto/driver.proto explains each call.

#ifndef SLUICE_DRIVER_DRIVER_H_
#define SLUICE_DRIVER_DRIVER_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/comm/value.h"
#include "sluice/engine/generate_options.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/pass_options.h"
#include "sluice/nn/clipped_loss.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

struct DriverOptions {
  // The job's output folder, whose job.json has the address and the token. It is read again after a lost connection.
  std::filesystem::path folder;
  // The job's HOST:PORT and token, which override those in job.json. Without a folder, the token defaults to
  // SLUICE_TOKEN.
  std::string address;
  std::string token;
  // How long a call keeps trying to reach a job that has not started, or does not answer. A call that the job is
  // working on may take any time, since the job has its own timeouts.
  absl::Duration patience = absl::Minutes(1);
  // The files for a job with mutual TLS, which override those that job.json names.
  TlsFiles tls;
};

// Samples lie along the first dimension of every tensor. For a language model, all are [samples, length].
struct Samples {
  Value input;
  Value target;
  // Optional per-target loss weights.
  at::Tensor weights;
  // Advantages make a language model's loss the clipped one. nn/clipped_loss.h describes these three.
  at::Tensor advantages;
  at::Tensor old_log_probabilities;
  at::Tensor reference_log_probabilities;
};

struct DriverBatch {
  // The entries may differ in shape.
  std::vector<Samples> entries;
  // The maximum number of microbatches that each entry is split into. With 0, the job's microbatch count is divided
  // among the entries.
  int microbatches = 0;
  // For entries that have advantages.
  ClipOptions clip;
};

// A connection to a job. Not thread-safe. A call whose connection breaks is retried, and never runs twice. A refused
// call leaves the job running.
//
// kAborted means that the job has failed. kDataLoss means that the job was restarted and the weights have rolled back.
// kUnavailable means that the job was unreachable for too long, so the call may or may not have run. After kDataLoss or
// kUnavailable every call fails: connect a new driver, whose steps() tells where the job stands.
class Driver {
 public:
  struct Parameter {
    std::string name;
    std::vector<int64_t> shape;
    bool trainable = true;
  };

  struct Evaluation {
    Losses losses;
    // The model's output for each entry of the batch.
    std::vector<Value> outputs;
  };

  // Connects to a job and takes over from any earlier driver. Gradients accumulated since the last step are discarded.
  static absl::StatusOr<std::unique_ptr<Driver>> Connect(DriverOptions options);

  // Destroying the driver leaves the job running.
  virtual ~Driver() = default;

  // The model's parameters and buffers.
  virtual const std::vector<Parameter>& parameters() const = 0;
  // The number of optimizer steps that the weights have taken.
  virtual int64_t steps() const = 0;

  // Replaces the optimizer with a new one that has no state. `options.shard` (ZeRO) is ignored in favor of the job's
  // setting, and `options.torch` is refused.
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

  // Like Pipeline::Generate(), except that `options.on_token` is refused.
  virtual absl::StatusOr<std::vector<Completion>> Generate(std::span<const Prompt> /*prompts*/,
                                                           const GenerateOptions& /*options*/) {
    return absl::UnimplementedError("this driver cannot generate");
  }

  virtual absl::StatusOr<StepResult> Step() = 0;
  // Like Step(), and adds the caller's own numbers to the step's metrics, which the job logs.
  virtual absl::StatusOr<StepResult> StepWithMetrics(const std::map<std::string, double>& /*metrics*/) {
    return absl::UnimplementedError("this driver cannot log metrics");
  }
  virtual absl::Status ZeroGradients() = 0;

  virtual absl::StatusOr<at::Tensor> FetchParameter(const std::string& name) = 0;
  virtual absl::StatusOr<at::Tensor> FetchGradient(const std::string& name) = 0;

  // Save and load checkpoints in the job's output folder. Without `step`, the newest intact checkpoint is loaded.
  virtual absl::Status Save() = 0;
  virtual absl::Status Load(std::optional<int64_t> step) = 0;
  absl::Status Load() { return Load(std::nullopt); }
  // Makes the job write its model and exit.
  virtual absl::Status Finish() = 0;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_DRIVER_H_
