// Checks the rules between a config's keys, fills in the defaults that depend on other keys or on the machine, and
// converts a config to the engine's options.
#ifndef SLUICE_TRAINER_SETTINGS_H_
#define SLUICE_TRAINER_SETTINGS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "sluice/comm/sharding/mesh.h"
#include "sluice/config/config.h"
#include "sluice/data/sampler.h"
#include "sluice/engine/planner/plan.h"
#include "sluice/optimizer/options.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

// Refuses a setting that would do nothing without another one.
absl::Status CheckDependentKeys(const LoadedConfig& config);

// Refuses settings that contradict each other, as far as the config alone shows. Fills in `output` and optimizer.betas.
absl::Status CheckSettings(LoadedConfig& config);

// Fills in train.batch_size and schedule.microbatches, and train.steps if the data has `samples`. Returns the sampler
// for the training data.
absl::StatusOr<Sampler> ResolveSizes(LoadedConfig& config, int64_t samples);

// Returns the schedule in schedule.file, or nullopt if the job uses no such file. Sets schedule.microbatches to the
// file's count.
absl::StatusOr<std::optional<ScheduleFamily>> ReadScheduleFile(LoadedConfig& config);

// Fills in schedule.chunks and parallel.pipeline, and returns the mesh of ranks. Without a `world_size`, the pipeline's
// depth comes from parallel.pipeline, the schedule `file`, parallel.split or the number of `devices`, in that order.
absl::StatusOr<Mesh> ResolveRanks(LoadedConfig& config, std::optional<int> world_size, int devices,
                                  const std::optional<ScheduleFamily>& file);

// Returns the precision `name`, with "auto" replaced by bf16 on a GPU that supports it and by fp32 elsewhere.
std::string ResolvePrecision(const std::string& name, at::DeviceType device);
// The functions below convert the settings of a config whose defaults have been filled in.
at::ScalarType PrecisionNamed(const std::string& name);
TlsFiles TlsFilesOf(const proto::Config& config);
LayoutOptions LayoutOptionsOf(const proto::Config& config);
OptimizerOptions OptimizerOptionsOf(const proto::Config& config);

}  // namespace sluice

#endif  // SLUICE_TRAINER_SETTINGS_H_
