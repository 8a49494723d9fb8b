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

// Returns bad input if the model lacks a loss, a metric's function or a layer's factory, has two layers of one name, or
// fails LossTable::Check() in another way.
absl::Status CheckModel(const Model& model);

// ParameterTable::Merge() for this rank's place in `groups`.
absl::StatusOr<ParameterTable> MergeTable(const MeshGroups& groups, const std::vector<std::string>& declarations,
                                          int rank, std::deque<Parameter>& local);

// Sets this rank's shard of a parameter from the whole tensor. This rank must hold the parameter.
void SetLocalPart(const ParameterInfo& info, const at::Tensor& whole, const Group& tensor_group);

struct LocalModel {
  // Collective. Builds this rank's stages, whose parameters have no memory yet. Ranks that differ on the layers' names
  // or on the layout are bad input.
  static absl::StatusOr<std::unique_ptr<LocalModel>> Build(const MeshGroups& groups, const Model& model,
                                                           const Layout& layout, uint64_t seed, Precision precision);

  // Collective. Gives the parameters their initial values, through `load` if it is set. They must have memory by now.
  absl::Status Fill(const MeshGroups& groups, uint64_t seed, const ParameterLoader& load);

  std::vector<at::Tensor> Buffers() const;

  std::deque<Parameter> parameters;
  ParameterTable table;
  // This rank's stages, by their index in the pipeline.
  std::map<int, Stage> stages;
  // The pipeline ranks that this rank exchanges tensors with: those with the neighbours of its stages, those that share
  // a tied weight with it, and rank 0. Rank 0's peers are all the others.
  std::vector<int> peers;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_LOCAL_MODEL_H_
