#include "sluice/engine/fetch.h"

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/zeros.h"
#include "c10/util/accumulate.h"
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

// Brings `own`, which is defined on the rank `sender` and has `shape`, to rank 0 of `communicator`, on the device `to`.
// It goes in pieces, so that a GPU needs no room for a whole parameter of another rank.
absl::StatusOr<at::Tensor> Collect(Communicator& communicator, int sender, const std::string& name,
                                   at::IntArrayRef shape, const at::Tensor& own, at::Device to) {
  constexpr int64_t kPiece = 1 << 23;
  if (communicator.rank() != 0 && communicator.rank() != sender) return at::Tensor();
  if (sender == 0) return to.is_cpu() ? own : own.to(to);
  at::Tensor whole;
  for (int64_t start = 0; start == 0 || start < c10::multiply_integers(shape); start += kPiece) {
    if (communicator.rank() != 0) {
      const at::Tensor piece = own.detach().reshape(-1).slice(0, start, start + kPiece);
      SLUICE_RETURN_IF_ERROR(SendValue(communicator, 0, name, piece.to(communicator.device())));
      SLUICE_RETURN_IF_ERROR(communicator.Flush());
      continue;
    }
    SLUICE_ASSIGN_OR_RETURN(const Value piece, ReceiveValue(communicator, sender, name));
    SLUICE_RETURN_IF_ERROR(communicator.Synchronize());
    if (start == 0) whole = at::empty(shape, piece.toTensor().options().device(to));
    whole.view(-1).slice(0, start, start + kPiece).copy_(piece.toTensor());
  }
  return whole;
}

// Fetches a whole tensor to rank 0, from the first data-parallel replica that holds it. There, `collect` brings a
// tensor-parallel shard to the first rank of its pipeline, and those ranks then all-gather their shards.
template <typename Collector>
absl::StatusOr<at::Tensor> Fetch(const MeshGroups& groups, const ParameterInfo& info, const Collector& collect) {
  const int holder = info.expert_rank.value_or(0);
  const bool holds = groups.data->rank() == holder && (info.partition || groups.tensor->rank() == 0);
  if (!holds && groups.world->rank() != 0) return at::Tensor();
  Communicator& pipeline = groups.pipeline->communicator();
  const bool relays = holder != 0 && pipeline.rank() == 0 && groups.tensor->rank() == 0;
  // Holds the senders back until rank 0 is ready, since a transport that buffers would pile the whole model up there.
  const std::string request = "request for " + info.name;
  if (relays) {
    Communicator& replicas = groups.data->communicator();
    SLUICE_RETURN_IF_ERROR(holds ? ReceiveValue(replicas, 0, request).status()
                                 : SendValue(replicas, holder, request, Value()));
  }
  at::Tensor tensor;
  if (holds) {
    SLUICE_RETURN_IF_ERROR(BroadcastValue(pipeline, request, Value()).status());
    SLUICE_ASSIGN_OR_RETURN(tensor, collect(pipeline));
    SLUICE_RETURN_IF_ERROR(pipeline.Flush());
  }
  if (holds && pipeline.rank() == 0 && info.partition && groups.tensor->size() > 1) {
    SLUICE_ASSIGN_OR_RETURN(tensor, info.partition->Join(*groups.tensor, tensor.detach(), info.shape));
  }
  if (relays) {
    SLUICE_ASSIGN_OR_RETURN(tensor,
                            Collect(groups.data->communicator(), holder, info.name, info.shape, tensor, at::kCPU));
  }
  return groups.world->rank() == 0 ? CopyToHost(pipeline, tensor) : at::Tensor();
}

}  // namespace

absl::StatusOr<at::Tensor> FetchValue(const MeshGroups& groups, const ParameterInfo& info, bool has_remainder) {
  const auto fetch = [&](at::Tensor Parameter::* half) {
    return Fetch(groups, info, [&](Communicator& pipeline) {
      return Collect(pipeline, info.owner(), info.name, info.local_shape,
                     pipeline.rank() == info.owner() ? info.FirstLocal()->*half : at::Tensor(),
                     info.partition && groups.tensor->size() > 1 ? pipeline.device() : at::kCPU);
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
  std::vector<double> total = {0};
  if (weight.defined()) {
    SLUICE_ASSIGN_OR_RETURN(const at::Tensor own, CopyToHost(groups.world->communicator(), weight));
    SLUICE_ASSIGN_OR_RETURN(total, SumOverJob(groups, "loss weight", {own.item<double>()}));
  }
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor sum,
                          Fetch(groups, info, [&](Communicator& pipeline) -> absl::StatusOr<at::Tensor> {
                            SLUICE_ASSIGN_OR_RETURN(const std::vector<at::Tensor> parts,
                                                    CollectGradientParts(pipeline, info, {0}, &Parameter::gradient));
                            at::Tensor so_far;
                            for (const at::Tensor& part : parts) so_far = so_far.defined() ? so_far.add(part) : part;
                            return so_far;
                          }));
  return total[0] == 0 || !sum.defined() ? sum : sum.div(total[0]);
}

absl::StatusOr<std::vector<Value>> FetchOutputs(const MeshGroups& groups, std::span<const Stage::Result> results) {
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
                                   const LossTable& table) {
  Communicator& world = groups.world->communicator();
  const at::Tensor terms =
      at::zeros({std::ssize(results), table.size()}, at::device(world.device()).dtype(at::kDouble));
  for (int64_t row = 0; row < terms.size(0); ++row) {
    if (results[row].terms.defined() && groups.tensor->rank() == 0) terms[row].copy_(results[row].terms);
  }
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor own, CopyToHost(world, terms));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank, AllGatherValues(world, "the losses", own));
  std::vector<at::Tensor> by_replica(groups.data->size());
  for (int rank = 0; rank < world.size(); ++rank) {
    at::Tensor& rows = by_replica[groups.mesh.RankIn(Axis::kData, rank)];
    rows = rows.defined() ? rows.add(by_rank[rank].toTensor()) : by_rank[rank].toTensor();
  }
  const auto scores_of = [&](const at::Tensor& row) {
    return table.ScoresOf({row.const_data_ptr<double>(), static_cast<size_t>(row.numel())});
  };
  Losses losses;
  const at::Tensor total = own.new_zeros({table.size()});
  for (const at::Tensor& row : at::cat(by_replica).unbind()) {
    losses.microbatches.push_back(scores_of(row));
    total.add_(row);
  }
  losses.total = scores_of(total);
  return losses;
}

absl::StatusOr<std::vector<RankStatistics>> GatherStatistics(Communicator& world, const RankStatistics& own) {
  const std::vector<int64_t> packed = {absl::ToInt64Nanoseconds(own.busy), own.peak_outstanding, own.peak_memory_bytes};
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all, GatherValues(world, "statistics", packed));
  std::vector<RankStatistics> statistics;
  for (const Value& value : all) {
    const std::vector<int64_t> numbers = value.toIntVector();
    statistics.push_back({absl::Nanoseconds(numbers[0]), static_cast<int>(numbers[1]), numbers[2]});
  }
  return statistics;
}

absl::StatusOr<std::vector<double>> SumOverJob(const MeshGroups& groups, const std::string& label,
                                               const std::vector<double>& own) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank, AllGatherValues(groups.world->communicator(), label, own));
  std::vector<double> total(own.size());
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (groups.mesh.RankIn(Axis::kTensor, rank) == 0)
      std::ranges::transform(total, by_rank[rank].toDoubleVector(), total.begin(), std::plus());
  }
  return total;
}

}  // namespace sluice
