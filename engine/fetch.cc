#include "sluice/engine/fetch.h"

#include "ATen/ops/cat.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/value_codec.h"
#include "sluice/nn/master_weights.h"
#include "sluice/nn/parameter.h"
#include "sluice/optimizer/tied_weights.h"

namespace sluice {
namespace {

at::Tensor HostCopy(const at::Tensor& tensor) {
  return tensor.detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
}

absl::StatusOr<at::Tensor> CopyToHost(Communicator& communicator, const at::Tensor& tensor) {
  SLUICE_RETURN_IF_ERROR(communicator.Synchronize());
  return HostCopy(tensor);
}

// `collect` brings a rank's part to the first rank of its pipeline. The first ranks of replica 0 then join theirs.
template <typename Collect>
absl::StatusOr<at::Tensor> Fetch(const MeshGroups& groups, const ParameterInfo& info, const Collect& collect) {
  if (groups.data->rank() != 0 || (groups.tensor->rank() != 0 && !info.partition)) return at::Tensor();
  Communicator& pipeline = groups.pipeline->communicator();
  // Holds the senders back until the first is ready, since a transport that buffers would pile the whole model up
  // there.
  SLUICE_RETURN_IF_ERROR(BroadcastValue(pipeline, "request for " + info.name, Value()).status());
  SLUICE_ASSIGN_OR_RETURN(at::Tensor tensor, collect(pipeline));
  SLUICE_RETURN_IF_ERROR(pipeline.Flush());
  if (pipeline.rank() == 0 && info.partition && groups.tensor->size() > 1) {
    SLUICE_ASSIGN_OR_RETURN(tensor, info.partition->Join(*groups.tensor, tensor.detach(), info.shape));
  }
  return groups.world->rank() == 0 ? CopyToHost(pipeline, tensor) : at::Tensor();
}

}  // namespace

absl::StatusOr<at::Tensor> FetchValue(const MeshGroups& groups, const ParameterInfo& info, bool has_remainder) {
  const auto fetch = [&](at::Tensor Parameter::* half) {
    return Fetch(groups, info, [&](Communicator& pipeline) -> absl::StatusOr<at::Tensor> {
      if (pipeline.rank() == info.owner()) {
        if (info.owner() != 0) SLUICE_RETURN_IF_ERROR(SendValue(pipeline, 0, info.name, info.FirstLocal()->*half));
        return info.FirstLocal()->*half;
      }
      if (pipeline.rank() != 0) return at::Tensor();
      SLUICE_ASSIGN_OR_RETURN(const Value value, ReceiveValue(pipeline, info.owner(), info.name));
      return value.toTensor();
    });
  };
  StoredWeight stored;
  SLUICE_ASSIGN_OR_RETURN(stored.value, fetch(&Parameter::value));
  if (has_remainder) {
    SLUICE_ASSIGN_OR_RETURN(stored.remainder, fetch(&Parameter::remainder));
  }
  if (!stored.value.defined() || stored.value.scalar_type() == info.dtype) return stored.value;
  at::Tensor whole = stored.value.new_empty(info.shape, info.dtype);
  stored.CopyTo(whole);
  return whole;
}

absl::StatusOr<at::Tensor> FetchMeanGradient(const MeshGroups& groups, const ParameterInfo& info,
                                             const at::Tensor& weight) {
  Communicator& world = groups.world->communicator();
  double total = 0;
  if (weight.defined()) {
    SLUICE_ASSIGN_OR_RETURN(const at::Tensor own, CopyToHost(world, weight));
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> weights,
                            GatherValues(world, "loss weight", groups.tensor->rank() == 0 ? own.item<double>() : 0.0));
    for (const Value& share : weights) total += share.toDouble();
  }
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor sum,
                          Fetch(groups, info, [&](Communicator& pipeline) -> absl::StatusOr<at::Tensor> {
                            SLUICE_ASSIGN_OR_RETURN(const std::vector<at::Tensor> parts,
                                                    CollectGradientParts(pipeline, info, {0}, &Parameter::gradient));
                            at::Tensor so_far;
                            for (const at::Tensor& part : parts) so_far = so_far.defined() ? so_far.add(part) : part;
                            return so_far;
                          }));
  return total == 0 ? sum : sum.div(total);
}

absl::StatusOr<std::vector<Value>> FetchOutputs(const MeshGroups& groups, const std::vector<Stage::Result>& results) {
  Communicator& world = groups.world->communicator();
  std::vector<Value> own;
  for (const Stage::Result& result : results) {
    if (groups.tensor->rank() == 0) own.push_back(result.output);
  }
  // The last stage's ranks are in the replicas' order.
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank,
                          GatherValues(world, "the outputs", c10::ivalue::Tuple::create(std::move(own))));
  SLUICE_RETURN_IF_ERROR(world.Synchronize());
  std::vector<Value> outputs;
  for (const Value& share : by_rank) {
    for (const Value& output : share.toTupleRef().elements()) outputs.push_back(MapTensors(output, HostCopy));
  }
  return outputs;
}

absl::StatusOr<Losses> FetchScores(const MeshGroups& groups, const std::vector<Stage::Result>& results,
                                   const std::vector<std::string>& metrics) {
  Communicator& world = groups.world->communicator();
  std::vector<double> own;
  if (!results.empty() && groups.tensor->rank() == 0) {
    std::vector<at::Tensor> rows(results.size());
    std::ranges::transform(results, rows.begin(), &Stage::Result::terms);
    SLUICE_ASSIGN_OR_RETURN(const at::Tensor all, CopyToHost(world, at::cat(rows)));
    own.assign(all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel());
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank, AllGatherValues(world, "the losses", own));
  Losses losses;
  std::vector<double> total(2 + 2 * metrics.size());
  for (const Value& share : by_rank) {
    const std::vector<double> numbers = share.toDoubleVector();
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (i % total.size() == 0) losses.microbatches.push_back(ScoresOf(std::span(numbers).subspan(i), metrics));
      total[i % total.size()] += numbers[i];
    }
  }
  losses.total = ScoresOf(total, metrics);
  return losses;
}

Scores ScoresOf(std::span<const double> terms, const std::vector<std::string>& metrics) {
  Scores scores{{terms[0], terms[1]}};
  for (size_t i = 0; i < metrics.size(); ++i) scores.metrics[metrics[i]] = {terms[2 * i + 2], terms[2 * i + 3]};
  return scores;
}

}  // namespace sluice
