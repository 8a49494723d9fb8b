// The part of a model that one rank builds.
#ifndef SLUICE_ENGINE_LOCAL_MODEL_H_
#define SLUICE_ENGINE_LOCAL_MODEL_H_

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/planner/layout.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// Refuses a model that lacks a part, or has two layers of one name.
absl::Status CheckModel(const Model& model);

// Sets this rank's part of a parameter that it holds.
void SetLocalPart(const ParameterInfo& info, const at::Tensor& whole, const Group& tensor_group);

struct LocalModel {
  // Collective. Ranks that differ on the layers' names or on the layout are bad input. The parameters have no memory
  // yet.
  static absl::StatusOr<std::unique_ptr<LocalModel>> Build(const MeshGroups& groups, const Model& model,
                                                           const Layout& layout, uint64_t seed, Precision precision);

  // Collective, once the parameters have memory. Gives them their first values, through `load` if it is set.
  absl::Status Fill(const MeshGroups& groups, uint64_t seed, const ParameterLoader& load);

  std::vector<at::Tensor> Buffers() const;

  std::deque<Parameter> parameters;
  ParameterTable table;
  // By their index in the pipeline.
  std::map<int, Stage> stages;
  // Those in its pipeline that this rank exchanges tensors with: its stages' neighbours, its ties, and the first.
  std::vector<int> peers;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_LOCAL_MODEL_H_
