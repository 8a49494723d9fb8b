// The rules between a config's keys, and the defaults that depend on other things.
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
absl::Status CheckCompanions(const LoadedConfig& config);

// What needs no other file: contradictions. Sets `output` and optimizer.betas.
absl::Status CheckSettings(LoadedConfig& config);

// Sets the batch size and microbatches, and the steps if there are `samples`. Returns the order to take those in.
absl::StatusOr<Sampler> ResolveSizes(LoadedConfig& config, int64_t samples);

// That of schedule.file, if the job uses one. Sets the microbatches.
absl::StatusOr<std::optional<ScheduleFamily>> ReadScheduleFile(LoadedConfig& config);

// Sets the schedule's chunks, and parallel.pipeline.
absl::StatusOr<Mesh> ResolveRanks(LoadedConfig& config, std::optional<int> world_size, int devices,
                                  const std::optional<ScheduleFamily>& file);

// Of a resolved config.
// Replaces auto by what it means on that kind of device.
std::string ResolvePrecision(const std::string& name, at::DeviceType device);
at::ScalarType PrecisionNamed(const std::string& name);
TlsFiles TlsFilesOf(const proto::Config& config);
LayoutOptions LayoutOptionsOf(const proto::Config& config);
OptimizerOptions OptimizerOptionsOf(const proto::Config& config);

}  // namespace sluice

#endif  // SLUICE_TRAINER_SETTINGS_H_
