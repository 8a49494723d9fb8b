// Fits a pipeline to its machine: checks the options, plans, and says what memory is left or how to need less.

#ifndef SLUICE_ENGINE_START_UP_H_
#define SLUICE_ENGINE_START_UP_H_

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/pipeline_options.h"
#include "sluice/nn/layer.h"

namespace sluice {

// Collective. Refuses a model or options that cannot work, or on which the ranks disagree. Returns the job's mesh.
absl::StatusOr<Mesh> CheckPipelineOptions(Session& session, const Model& model, const PipelineOptions& options);

// Collective. Times the layers if that helps, and returns the planner's choice, which is the same on every rank.
absl::StatusOr<Plan> ChoosePlan(const MeshGroups& groups, const Model& model, const PipelineOptions& options);

// Collective. Returns the number of ranks on this host, whether or not the launcher has said.
absl::StatusOr<int> RanksOnHost(Session& session);
// Returns the host memory that each of `neighbours` ranks on this host can still take without crowding it.
double HostShare(int neighbours);
// Like HostShare(), for this rank, and within its own memory limit if it computes on the CPU.
double SpareHostBytes(const MeshGroups& groups, const Plan& plan, int neighbours);

// Adds advice to a failure for lack of memory. `in_pass` says that more than the parameters and their state was held.
absl::Status WithRemedies(const absl::Status& failure, const PipelineOptions& options, bool in_pass);

}  // namespace sluice

#endif  // SLUICE_ENGINE_START_UP_H_
