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

// Each rank's value holds its terms and its squares. The result has the total of the squares last.
std::vector<double> Sum(const std::vector<Value>& by_rank, size_t terms) {
  std::vector<double> totals(terms);
  SumOfSquares squares;
  for (const Value& value : by_rank) {
    const auto& items = value.toTupleRef().elements();
    for (size_t i = 0; const double term : items[0].toDoubleVector()) totals.at(i++) += term;
    squares.Merge(items[1].toStringRef());
  }
  totals.push_back(squares.Total());
  return totals;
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
                                        const at::Tensor& terms) {
  Communicator& world = groups.world->communicator();
  const at::Tensor on_device = at::cat({terms, block_norms});
  SLUICE_RETURN_IF_ERROR(world.Synchronize());
  const at::Tensor on_host = on_device.cpu();
  const std::span numbers(on_host.const_data_ptr<double>(), on_host.numel());
  SumOfSquares squares;
  for (const double norm : numbers.subspan(terms.numel())) squares.Add(static_cast<float>(norm));
  // The ranks of a tensor group all have the same loss.
  const std::vector<double> own(numbers.begin(), numbers.begin() + (groups.tensor->rank() == 0 ? terms.numel() : 0));
  SLUICE_ASSIGN_OR_RETURN(
      const std::vector<Value> by_rank,
      GatherValues(world, "share of the step's totals", c10::ivalue::Tuple::create(own, squares.Serialise())));
  SLUICE_ASSIGN_OR_RETURN(const Value shared, BroadcastValue(world, "the step's totals", Sum(by_rank, terms.numel())));
  const std::vector<double> totals = shared.toDoubleVector();
  return StepTotals{{totals.begin(), totals.end() - 1}, totals.back()};
}

}  // namespace sluice
