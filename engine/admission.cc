#include "sluice/engine/admission.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/engine/schedule/validator.h"

namespace sluice {

Admission::Admission(const MeshGroups& groups, const Layout& layout, const Model& model, const ParameterTable& table)
    : groups_(groups), layout_(layout) {
  const std::vector<int> stages = layout.LayerStages();
  for (const ParameterInfo& info : table.entries()) {
    if (info.expert_rank) stages_with_experts_.insert(stages[info.uses[0].layer]);
  }
  if (groups.expert != nullptr && model.filler) filler_ = {model.filler->first, model.filler->second};
}

absl::StatusOr<std::vector<Value>> Admission::Announce(const Batch& batch, bool forward_only) const {
  std::vector<int64_t> own = {std::ssize(batch), forward_only ? 1 : 0};
  for (const Recomputation& each : layout_.savings.recompute) own.push_back(each.layers);
  return AllGatherValues(groups_.data->communicator(), "batch size", own);
}

absl::StatusOr<AdmittedBatch> Admission::Admit(const Batch& batch, std::span<const Value> announced) {
  AdmittedBatch admitted{.batch = batch};
  std::vector<ReplicaPass> passes;
  for (const Value& value : announced) {
    const std::vector<int64_t> numbers = value.toIntVector();
    if (std::ssize(passes) == groups_.data->rank()) admitted.first = admitted.total;
    admitted.total += numbers[0];
    passes.push_back({static_cast<int>(numbers[0]), numbers[1] != 0, {numbers.begin() + 2, numbers.end()}});
  }
  if (admitted.total == 0) return BadInput("a batch needs at least one microbatch");
  const int most = std::ranges::max(passes, {}, &ReplicaPass::microbatches).microbatches;
  if (!schedules_.contains(most)) {
    SLUICE_ASSIGN_OR_RETURN(CompiledSchedule compiled, layout_.Compile(most));
    schedules_.emplace(most, std::move(compiled));
  }
  admitted.compiled = &schedules_.at(most);
  if (groups_.expert == nullptr) return admitted;
  if (filler_) {
    admitted.batch.resize(most, *filler_);
    for (ReplicaPass& pass : passes) pass.microbatches = most;
  }
  const absl::Status status = CheckAllToAlls(admitted.compiled->schedule, stages_with_experts_, passes);
  if (status.ok()) return admitted;
  return BadInput(status.message(),
                  filler_ ? "" : "; without Model::filler, all replicas need the same number of microbatches");
}

}  // namespace sluice
