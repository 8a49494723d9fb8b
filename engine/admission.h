// Settles with the other data-parallel replicas how a batch is run, before any of it is.

#ifndef SLUICE_ENGINE_ADMISSION_H_
#define SLUICE_ENGINE_ADMISSION_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/planner/layout.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

struct AdmittedBatch {
  // Compiled for the most microbatches that any replica has.
  const CompiledSchedule* compiled;
  // This replica's microbatches. Under expert parallelism, Model::filler makes their number up to the schedule's.
  Batch batch;
  // Where this replica's own microbatches start among those of all replicas, and how many all have together.
  int64_t first = 0;
  int64_t total = 0;
};

class Admission {
 public:
  // `groups` and `layout` must outlive this object.
  Admission(const MeshGroups& groups, const Layout& layout, const Model& model, const ParameterTable& table);

  // Collective. All-gathers what each replica is about to run.
  absl::StatusOr<std::vector<Value>> Announce(const Batch& batch, bool forward_only) const;
  // Takes the result of Announce(). A refusal is the same on all ranks.
  absl::StatusOr<AdmittedBatch> Admit(const Batch& batch, std::span<const Value> announced);

  bool has_admitted() const { return !schedules_.empty(); }

 private:
  const MeshGroups& groups_;
  const Layout& layout_;
  // Both are empty without expert parallelism.
  std::set<int> stages_with_experts_;
  std::optional<Microbatch> filler_;
  // The compiled schedules, by number of microbatches.
  std::map<int, CompiledSchedule> schedules_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_ADMISSION_H_
