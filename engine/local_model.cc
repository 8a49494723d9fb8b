#include "sluice/engine/local_model.h"

#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

absl::Status CheckModel(const Model& model) {
  if (!model.loss) return BadInput("the model has no loss");
  std::set<std::string> names;
  for (const LayerSpec& layer : model.layers) {
    if (!layer.build) return BadInput("layer ", layer.name, " has no factory");
    if (!names.insert(layer.name).second) return BadInput("two layers are named \"", layer.name, "\"");
  }
  return absl::OkStatus();
}

absl::Status CheckAgreement(Session& session, const Model& model, const Layout& layout) {
  std::string own = absl::StrCat(absl::StrJoin(layout.split(), ","), ";", absl::StrJoin(layout.LayerRanks(), ","), ";",
                                 layout.max_outstanding().value_or(0));
  for (const LayerSpec& layer : model.layers) absl::StrAppend(&own, ";", layer.name, "=", layer.cost);
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(own));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0])
      return BadInput("rank ", rank, " disagrees with rank 0 on the model's layers or their layout");
  }
  return absl::OkStatus();
}

std::vector<int> PeersOf(const Session& session, const Layout& layout, const LocalModel& local) {
  std::set<int> peers = {0};
  for (int rank = 1; session.rank() == 0 && rank < session.world_size(); ++rank) peers.insert(rank);
  for (const auto& [index, stage] : local.stages) {
    if (index > 0) peers.insert(layout.RankOfStage(index - 1));
    if (index + 1 < layout.stages()) peers.insert(layout.RankOfStage(index + 1));
  }
  for (const ParameterInfo& info : local.table.entries()) {
    if (info.FirstLocal() == nullptr) continue;
    for (const ParameterInfo::Use& use : info.uses) peers.insert(use.rank);
  }
  peers.erase(session.rank());
  return {peers.begin(), peers.end()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalModel>> LocalModel::Build(Session& session, const Model& model,
                                                              const Layout& layout, at::Device device) {
  SLUICE_RETURN_IF_ERROR(CheckModel(model));
  SLUICE_RETURN_IF_ERROR(CheckAgreement(session, model, layout));
  auto local = std::make_unique<LocalModel>();
  for (int stage = 0; stage < layout.stages(); ++stage) {
    if (layout.RankOfStage(stage) != session.rank()) continue;
    std::vector<Stage::NamedLayer> layers;
    for (int index = layout.FirstLayer(stage); index < layout.FirstLayer(stage + 1); ++index) {
      const LayerSpec& spec = model.layers[index];
      session.Work("the building of layer " + spec.name);
      LayerBuilder builder(index, device, local->parameters);
      layers.push_back({spec.name, spec.build(builder)});
    }
    local->stages.try_emplace(stage, std::move(layers), stage + 1 == layout.stages() ? model.loss : nullptr, device);
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> declarations,
                          session.AllGather(ParameterTable::Declare(local->parameters)));
  SLUICE_ASSIGN_OR_RETURN(local->table, ParameterTable::Merge(declarations, session.rank(), local->parameters));
  local->peers = PeersOf(session, layout, *local);
  return local;
}

}  // namespace sluice
