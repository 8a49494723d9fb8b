#include "sluice/engine/local_model.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/nn/master_weights.h"
#include "sluice/optimizer/tied_weights.h"

namespace sluice {
namespace {

absl::Status CheckAgreement(Session& session, const Model& model, const Layout& layout) {
  std::string own = absl::StrCat(absl::StrJoin(layout.split, ","), ";", absl::StrJoin(layout.LayerRanks(), ","), ";",
                                 layout.max_outstanding.value_or(0), ";", layout.name);
  for (const LayerSpec& layer : model.layers) absl::StrAppend(&own, ";", layer.name, "=", layer.cost);
  absl::StrAppend(&own, ";", absl::StrJoin(LossTable(model).names(), ","), ";", absl::StrJoin(model.side_inputs, ","),
                  model.side_inputs_from_target ? ";derived" : "", model.filler ? ";filler" : "");
  for (const auto& [name, term] : model.auxiliary_losses)
    absl::StrAppend(&own, ";", term.coefficient, term.weight ? "w" : "");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(own));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0])
      return BadInput("rank ", rank, " disagrees with rank 0 on the model's layers, its metrics or their layout");
  }
  return absl::OkStatus();
}

std::vector<int> PeersOf(const Group& pipeline, const Layout& layout, const LocalModel& local) {
  std::set<int> peers = {0};
  for (int rank = 1; pipeline.rank() == 0 && rank < pipeline.size(); ++rank) peers.insert(rank);
  for (const auto& [index, stage] : local.stages) {
    // Generation sends tokens from the last stage back to the first.
    for (const int step : {1, layout.stages() - 1}) peers.insert(layout.RankOfStage((index + step) % layout.stages()));
  }
  for (const ParameterInfo& info : local.table.entries()) {
    if (info.FirstLocal() == nullptr) continue;
    for (const ParameterInfo::Use& use : info.uses) peers.insert(use.rank);
  }
  peers.erase(pipeline.rank());
  return {peers.begin(), peers.end()};
}

// All-gathers the parameter declarations, and returns them by pipeline rank. All ranks with the same pipeline rank must
// declare the same parameters.
absl::StatusOr<std::vector<std::string>> ShareDeclarations(Session& session, int places,
                                                           const std::deque<Parameter>& own) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(ParameterTable::Declare(own)));
  std::vector<std::string> by_place;
  for (int rank = 0, copies = session.world_size() / places; rank < session.world_size(); ++rank) {
    if (rank % copies == 0) by_place.push_back(all[rank]);
    if (all[rank] != by_place.back())
      return BadInput("rank ", rank, " disagrees with rank ", rank - rank % copies,
                      " on the parameters of their layers");
  }
  return by_place;
}

}  // namespace

absl::Status CheckModel(const Model& model) {
  SLUICE_RETURN_IF_ERROR(LossTable(model).Check());
  std::set<std::string> names;
  for (const LayerSpec& layer : model.layers) {
    if (!layer.build && !model.build_stage) return BadInput("layer ", layer.name, " has no factory");
    if (!names.insert(layer.name).second) return BadInput("two layers are named \"", layer.name, "\"");
  }
  return absl::OkStatus();
}

absl::StatusOr<ParameterTable> MergeTable(const MeshGroups& groups, const std::vector<std::string>& declarations,
                                          int rank, std::deque<Parameter>& local) {
  return ParameterTable::Merge(declarations, rank, local, groups.tensor->rank(), groups.tensor->size(),
                               groups.expert ? groups.expert->rank() : 0, groups.mesh.expert_size());
}

void SetLocalPart(const ParameterInfo& info, const at::Tensor& whole, const Group& tensor_group) {
  const Parameter& own = *info.FirstLocal();
  if (whole.is_same(own.value)) return;
  StoredWeight{own.value, own.remainder}.Set(
      info.partition ? info.partition->PartOf(whole, tensor_group.rank(), tensor_group.size()) : whole);
}

absl::StatusOr<std::unique_ptr<LocalModel>> LocalModel::Build(const MeshGroups& groups, const Model& model,
                                                              const Layout& layout, uint64_t seed,
                                                              Precision precision) {
  const Group& pipeline = *groups.pipeline;
  Session& session = pipeline.communicator().session();
  SLUICE_RETURN_IF_ERROR(CheckAgreement(session, model, layout));
  auto local = std::make_unique<LocalModel>();
  for (int stage = 0; stage < layout.stages(); ++stage) {
    if (layout.RankOfStage(stage) != pipeline.rank()) continue;
    session.Work(absl::StrCat("the building of stage ", stage));
    local->stages.try_emplace(
        stage,
        model.Build(layout.FirstLayer(stage), layout.FirstLayer(stage + 1), pipeline.device(), seed, local->parameters),
        LossTable(model), /*last=*/stage + 1 == layout.stages(), groups, precision);
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> declarations,
                          ShareDeclarations(session, pipeline.size(), local->parameters));
  SLUICE_ASSIGN_OR_RETURN(local->table, MergeTable(groups, declarations, pipeline.rank(), local->parameters));
  if (groups.expert != nullptr && std::ranges::none_of(local->table.entries(), [](const ParameterInfo& info) {
        return info.expert_rank.has_value();
      }))
    return BadInput("expert parallelism needs a model with experts");
  for (const ParameterInfo& info : local->table.entries()) {
    if (info.uses.size() > 1 || info.FirstLocal() == nullptr || !info.FirstLocal()->spec.must_be_tied) continue;
    return BadInput("layer ", model.layers[info.uses[0].layer].name, " ties a parameter to ", info.name,
                    ", which no other layer has");
  }
  local->peers = PeersOf(pipeline, layout, *local);
  return local;
}

absl::Status LocalModel::Fill(const MeshGroups& groups, uint64_t seed, const ParameterLoader& load) {
  Communicator& pipeline = groups.pipeline->communicator();
  for (const ParameterInfo& info : table.entries()) {
    const Parameter* first = info.FirstLocal();
    if (first == nullptr) continue;
    pipeline.session().Work("the loading of " + info.name);
    // A loader may leave a buffer as it is.
    if (load ? info.buffer : info.owner() == pipeline.rank())
      SetLocalPart(info, first->InitialValue(seed), *groups.tensor);
    if (!load) continue;
    const bool split = first->remainder.defined();
    const at::Tensor whole = info.local_shape == info.shape && !split
                                 ? first->value
                                 : at::empty(info.shape, split ? info.dtype : first->value.scalar_type());
    SLUICE_RETURN_IF_ERROR(load(info, whole));
    SetLocalPart(info, whole, *groups.tensor);
  }
  // A module that was made outside its factory may differ from process to process.
  std::vector<at::Tensor> adopted;
  for (Parameter& parameter : parameters) {
    if (std::exchange(parameter.original, {}).defined() && !parameter.spec.partition)
      adopted.push_back(parameter.value);
  }
  pipeline.session().Await("the first replica's modules");
  for (Group* copies : {groups.data.get(), groups.tensor.get()}) {
    if (copies->size() > 1 && !adopted.empty())
      SLUICE_RETURN_IF_ERROR(BroadcastCoalesced(*copies, adopted, /*root=*/0));
  }
  pipeline.session().Await("the values of tied weights");
  return load ? absl::OkStatus() : BroadcastTiedWeights(pipeline, table);
}

std::vector<at::Tensor> LocalModel::Buffers() const {
  std::vector<at::Tensor> buffers;
  for (const Parameter& parameter : parameters) {
    if (parameter.spec.buffer) buffers.push_back(parameter.value);
  }
  return buffers;
}

}  // namespace sluice
