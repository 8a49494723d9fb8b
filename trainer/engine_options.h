// Turns a resolved job into the options of the engine's session, pipeline and planner.

#ifndef SLUICE_TRAINER_ENGINE_OPTIONS_H_
#define SLUICE_TRAINER_ENGINE_OPTIONS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/rpc/session_options.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

SessionOptions SessionOptionsOf(const JobSpec& job, const Launch& launch);

// Collective. Gives this rank its share of the cores, and returns the options to create its pipeline with.
absl::StatusOr<PipelineOptions> PrepareRank(const JobSpec& job, Session& session);

// Times the layers in this process alone, and returns the planner's candidates, with its choice first. Assumes that
// transfers take no time, and that tensor parallelism divides every layer's cost evenly.
absl::StatusOr<std::vector<Plan>> PlanAlone(const JobSpec& job);

}  // namespace sluice

#endif  // SLUICE_TRAINER_ENGINE_OPTIONS_H_
