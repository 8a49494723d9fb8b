#include "sluice/optimizer/totals.h"

#include <algorithm>
#include <span>

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/linalg_vector_norm.h"
#include "sluice/base/status.h"
#include "sluice/comm/value_collectives.h"
#include "sluice/optimizer/sum_of_squares.h"

namespace sluice {
namespace {

// The blocks of the bucket's shard that count here, from the shard's start, with neighbours joined.
std::vector<Range> CountedBlocks(const Bucket& bucket, const MeshGroups& groups) {
  std::vector<Range> counted;
  const auto block = [&](int64_t element) {
    return (std::clamp(element, bucket.shard.start, bucket.shard.end) - bucket.shard.start) / kBlock;
  };
  for (const Bucket::Member& member : bucket.members) {
    const Range range{block(member.range.start), block(member.range.end)};
    if (member.use != member.info->uses[0].local || (!member.info->partition && groups.tensor->rank() != 0) ||
        range.size() == 0)
      continue;
    if (counted.empty() || counted.back().end != range.start) counted.push_back(range);
    counted.back().end = range.end;
  }
  return counted;
}

// Each rank's value holds its loss sum, its weight and its squares.
std::vector<double> Sum(const std::vector<Value>& by_rank) {
  double loss_sum = 0;
  double weight = 0;
  SumOfSquares squares;
  for (const Value& value : by_rank) {
    const auto& items = value.toTupleRef().elements();
    loss_sum += items[0].toDouble();
    weight += items[1].toDouble();
    squares.Merge(items[2].toStringRef());
  }
  return {loss_sum, weight, squares.Total()};
}

}  // namespace

at::Tensor BlockNorms(const std::vector<Bucket>& buckets, const MeshGroups& groups) {
  std::vector<at::Tensor> norms = {at::empty({0}, at::device(groups.world->device()).dtype(at::kFloat))};
  for (const Bucket& bucket : buckets) {
    const std::vector<Range> counted = CountedBlocks(bucket, groups);
    if (counted.empty()) continue;
    const at::Tensor all =
        at::linalg_vector_norm(Within(bucket.gradients, bucket.shard).view({-1, kBlock}), 2, 1, /*keepdim=*/false,
                               c10::promoteTypes(bucket.gradients.scalar_type(), at::kFloat));
    for (const Range range : counted) norms.push_back(Within(all, range));
  }
  return at::cat(norms).to(at::kDouble);
}

absl::StatusOr<StepTotals> ReduceTotals(const MeshGroups& groups, const at::Tensor& block_norms,
                                        const at::Tensor& loss) {
  Communicator& world = groups.world->communicator();
  const at::Tensor on_device = at::cat({loss, block_norms});
  SLUICE_RETURN_IF_ERROR(world.Synchronize());
  const at::Tensor on_host = on_device.cpu();
  const std::span numbers(on_host.const_data_ptr<double>(), on_host.numel());
  SumOfSquares squares;
  for (const double norm : numbers.subspan(2)) squares.Add(static_cast<float>(norm));
  // The ranks of a tensor group all have the same loss.
  const bool speaks = groups.tensor->rank() == 0;
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank,
                          GatherValues(world, "share of the step's totals",
                                       c10::ivalue::Tuple::create(speaks ? numbers[0] : 0.0, speaks ? numbers[1] : 0.0,
                                                                  squares.Serialise())));
  SLUICE_ASSIGN_OR_RETURN(const Value shared, BroadcastValue(world, "the step's totals", Sum(by_rank)));
  const std::vector<double> totals = shared.toDoubleVector();
  return StepTotals{totals[0], totals[1], totals[2]};
}

}  // namespace sluice
