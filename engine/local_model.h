// The part of a model that one rank builds.
#ifndef SLUICE_ENGINE_LOCAL_MODEL_H_
#define SLUICE_ENGINE_LOCAL_MODEL_H_

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/layout.h"
#include "sluice/engine/stage.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/rpc/session.h"

namespace sluice {

struct LocalModel {
  // Collective. Ranks that differ on the layers' names or on the layout are bad input. The parameters have no memory
  // yet.
  static absl::StatusOr<std::unique_ptr<LocalModel>> Build(Session& session, const Model& model, const Layout& layout,
                                                           at::Device device);

  std::deque<Parameter> parameters;
  ParameterTable table;
  // By their index in the pipeline.
  std::map<int, Stage> stages;
  // The ranks that this one exchanges tensors with: its stages' neighbours, those it has ties to, and rank 0.
  std::vector<int> peers;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_LOCAL_MODEL_H_
