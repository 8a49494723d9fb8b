// The figures of one training step, and the interface of everything that shows or stores them.

#ifndef SLUICE_TRAINER_REPORT_REPORTER_H_
#define SLUICE_TRAINER_REPORT_REPORTER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/base/json.h"
#include "sluice/optimizer/step_result.h"

namespace sluice {

// A prompt, as a text or a list of messages, and what the model made of it.
struct TextSample {
  OrderedJson prompt;
  std::string completion;
};

struct StepMetrics {
  double TokensPerSecond() const { return static_cast<double>(tokens) * 1000 / step_ms; }

  StepResult result;
  // The input tokens, or the samples of a model that does not take tokens.
  int64_t tokens = 0;
  // The wall time of the whole step, until every rank has stepped.
  double step_ms = 0;
  // Each of the next three vectors has an entry for each rank.
  std::vector<double> idle_fraction;
  std::vector<int> peak_outstanding;
  std::vector<int64_t> peak_memory_bytes;
  // The objective's metrics on the held-out data, if that was evaluated after this step.
  std::map<std::string, double> held_out;
  // The number of tokens that had a target, for a model that takes tokens.
  std::optional<int64_t> targets;
  // Model FLOPs utilisation, where both the model's FLOPs and the GPUs' data-sheet rate are known.
  std::optional<double> mfu;
  // The epochs completed so far, with a fraction. Unset if a driver sends the batches.
  std::optional<double> epoch;
  // The completions of eval.prompts, if there was an evaluation after this step.
  std::vector<TextSample> samples;
};

// Only rank 0 has reporters.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Called when training starts from, or rolls back to, just after `step`. Must drop whatever is stored about later
  // steps.
  virtual absl::Status StartAfter(int64_t /*step*/) { return absl::OkStatus(); }
  virtual absl::Status Report(const StepMetrics& metrics) = 0;
  // Called before a checkpoint is saved. Returns once the files that a resumed job will append to are on disk.
  virtual absl::Status Sync() { return absl::OkStatus(); }
  // Called after the last step has been reported.
  virtual void Finish() {}
};

using Reporters = std::vector<std::unique_ptr<Reporter>>;

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_REPORTER_H_
