#include "sluice/engine/local_model.h"

#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

absl::Status CheckAgreement(Session& session, const Model& model, const Layout& layout) {
  std::string own = absl::StrCat(absl::StrJoin(layout.split, ","), ";", absl::StrJoin(layout.LayerRanks(), ","), ";",
                                 layout.max_outstanding.value_or(0), ";", layout.name);
  for (const LayerSpec& layer : model.layers) absl::StrAppend(&own, ";", layer.name, "=", layer.cost);
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(own));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0])
      return BadInput("rank ", rank, " disagrees with rank 0 on the model's layers or their layout");
  }
  return absl::OkStatus();
}

std::vector<int> PeersOf(const Group& pipeline, const Layout& layout, const LocalModel& local) {
  std::set<int> peers = {0};
  for (int rank = 1; pipeline.rank() == 0 && rank < pipeline.size(); ++rank) peers.insert(rank);
  for (const auto& [index, stage] : local.stages) {
    if (index > 0) peers.insert(layout.RankOfStage(index - 1));
    if (index + 1 < layout.stages()) peers.insert(layout.RankOfStage(index + 1));
  }
  for (const ParameterInfo& info : local.table.entries()) {
    if (info.FirstLocal() == nullptr) continue;
    for (const ParameterInfo::Use& use : info.uses) peers.insert(use.rank);
  }
  peers.erase(pipeline.rank());
  return {peers.begin(), peers.end()};
}

// By place in the pipeline. All ranks with the same place must declare the same.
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
  if (!model.loss) return BadInput("the model has no loss");
  std::set<std::string> names;
  for (const LayerSpec& layer : model.layers) {
    if (!layer.build) return BadInput("layer ", layer.name, " has no factory");
    if (!names.insert(layer.name).second) return BadInput("two layers are named \"", layer.name, "\"");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<LocalModel>> LocalModel::Build(const MeshGroups& groups, const Model& model,
                                                              const Layout& layout) {
  const Group& pipeline = *groups.pipeline;
  Session& session = pipeline.communicator().session();
  const at::Device device = pipeline.device();
  SLUICE_RETURN_IF_ERROR(CheckAgreement(session, model, layout));
  auto local = std::make_unique<LocalModel>();
  for (int stage = 0; stage < layout.stages(); ++stage) {
    if (layout.RankOfStage(stage) != pipeline.rank()) continue;
    std::vector<Stage::NamedLayer> layers;
    for (int index = layout.FirstLayer(stage); index < layout.FirstLayer(stage + 1); ++index) {
      const LayerSpec& spec = model.layers[index];
      session.Work("the building of layer " + spec.name);
      LayerBuilder builder(index, device, local->parameters);
      layers.push_back({spec.name, spec.build(builder), index});
    }
    local->stages.try_emplace(stage, std::move(layers), stage + 1 == layout.stages() ? model.loss : nullptr, device,
                              groups.tensor->size() > 1 ? groups.tensor.get() : nullptr);
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> declarations,
                          ShareDeclarations(session, pipeline.size(), local->parameters));
  SLUICE_ASSIGN_OR_RETURN(local->table, ParameterTable::Merge(declarations, pipeline.rank(), local->parameters,
                                                              groups.tensor->rank(), groups.tensor->size()));
  local->peers = PeersOf(pipeline, layout, *local);
  return local;
}

}  // namespace sluice
