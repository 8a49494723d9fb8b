// `sluice plan`: shows a schedule without training.

#ifndef SLUICE_CLI_PLAN_H_
#define SLUICE_CLI_PLAN_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/config/config.h"

namespace sluice {

// The flags that describe a schedule without a model or a config.
struct PlanFlags {
  std::string kind = "auto";
  int ranks = 0;
  int microbatches = 0;
  int chunks = 2;
  // The times of a forward pass (F), an input gradient (I), a weight gradient (W) and a transfer, per rank and
  // microbatch.
  std::vector<double> costs = {1, 1, 1, 0};
  std::optional<int> max_outstanding;
  // A rank's memory limit. The unit is the activations of one microbatch over all of the rank's stages.
  std::optional<double> memory;
  // The fraction of a microbatch's activations that is held between its input gradient (I) and its weight gradient (W).
  double held_until_w = 1;
};

struct PlanOutput {
  // Print only the schedule, in PyTorch's compute-only CSV.
  bool csv = false;
  // Where to write the timeline as a picture, if anywhere.
  std::string svg;
  // Print only a job's plan, as a JSON object.
  bool json = false;
};

absl::Status PlanSchedule(const PlanFlags& flags, const PlanOutput& output);
// `devices` is what ParseDevices() takes, or unset for this host. A job that does not fit is bad input.
absl::Status PlanJob(const LoadedConfig& config, const std::optional<std::string>& devices, const PlanOutput& output);

}  // namespace sluice

#endif  // SLUICE_CLI_PLAN_H_
