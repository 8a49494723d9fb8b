#include "sluice/trainer/memory_estimate.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <utility>

#include "c10/util/accumulate.h"

namespace sluice {

std::vector<MemoryEstimate> EstimateMemory(const Job& job, const Schedule& schedule) {
  std::vector<MemoryEstimate> ranks(schedule.ranks());
  const proto::OptimizerConfig& optimizer = job.config.optimizer();
  const int replicas = job.mesh.size(Axis::kData);
  const int tensor = job.mesh.size(Axis::kTensor);
  const double state = (optimizer.kind() == "adamw" ? 2.0
                        : optimizer.momentum() != 0 ? 1.0
                                                    : 0.0) /
                       (optimizer.shard() ? replicas : 1);
  const std::vector<int> layer_ranks = job.layout.LayerRanks();
  std::set<std::pair<int, std::string>> held;
  for (const Parameter& parameter : job.model.DeclaredParameters()) {
    const int rank = layer_ranks[parameter.layer];
    // A further use on the same rank adds only its own gradient.
    const ParameterSpec& spec = parameter.spec;
    const double copies = held.emplace(rank, spec.name).second ? 2 + state : 1;
    const std::vector<int64_t> shape = spec.partition ? spec.partition->LocalShape(spec.shape, 0, tensor) : spec.shape;
    ranks[rank].parameters +=
        static_cast<double>(c10::multiply_integers(shape) * c10::elementSize(spec.dtype)) * copies;
  }

  const double samples = std::ceil(1.0 * job.config.train().batch_size() / schedule.microbatches / replicas);
  // For each stage and microbatch: all that its backward pass needs, and what it holds while it waits for that.
  std::vector<double> whole(schedule.stages());
  std::vector<double> waiting(schedule.stages());
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    const int first = job.layout.FirstLayer(stage);
    for (int i = first; i < job.layout.FirstLayer(stage + 1); ++i) {
      const LayerSpec& layer = job.model.layers[i];
      whole[stage] += samples * (layer.activation_bytes - layer.sharded_activation_bytes * (tensor - 1) / tensor);
    }
    const double input = first == 0 ? 0 : samples * job.model.layers[first - 1].output_bytes;
    waiting[stage] = job.config.schedule().recompute() ? input : whole[stage];
  }
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    double now = 0;
    for (const Action& action : schedule.actions[rank]) {
      if (action.kind == ActionKind::kForward) now += waiting[action.stage];
      ranks[rank].activations = std::max(ranks[rank].activations, now - waiting[action.stage] + whole[action.stage]);
      if (action.Releases()) now -= waiting[action.stage];
    }
  }
  return ranks;
}

}  // namespace sluice
