#include "sluice/optimizer/step_totals.h"

#include <algorithm>
#include <cmath>

#include "ATen/ops/cat.h"
#include "ATen/ops/stack.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/optimizer/sum_of_squares.h"

namespace sluice {
namespace {

// Returns the ranges of the bucket's shard that count towards the norm on this rank, with adjacent ranges merged.
std::vector<Range> CountedRanges(const Bucket& bucket, const MeshGroups& groups) {
  std::vector<Range> counted;
  // Where two stacked parameters share a block, the block counts with the second.
  const auto clamp = [&](int64_t element) {
    return std::clamp(element / kBlock * kBlock, bucket.shard.start, bucket.shard.end);
  };
  for (const Bucket::Member& member : bucket.members) {
    const Range range{clamp(member.range.start), clamp(member.range.end)};
    if (member.use != member.info->uses[0].local ||
        (member.info->IsReplicatedOver(Axis::kTensor) && groups.tensor->rank() != 0) || range.size() == 0)
      continue;
    if (counted.empty() || counted.back().end != range.start) counted.push_back(range);
    counted.back().end = range.end;
  }
  return counted;
}

}  // namespace

StepReducer::StepReducer(const MeshGroups& groups, const std::vector<Bucket>& buckets)
    : groups_(groups), bin_units_(Upload(BinUnits(), groups.world->device())) {
  for (const Bucket& bucket : buckets) {
    for (const Range range : CountedRanges(bucket, groups)) counted_.push_back(Within(bucket.gradients, range));
  }
}

at::Tensor StepReducer::OwnSquares() const {
  const at::Tensor bins = bin_units_.new_zeros(bin_units_.sizes(), at::kLong);
  for (const at::Tensor& gradients : counted_) AddSquares(gradients, bins);
  return bins;
}

absl::StatusOr<StepTotals> StepReducer::Reduce(const at::Tensor& squares, const at::Tensor& terms,
                                               const StepScaling& scaling) const {
  // Each data-parallel replica's terms have a row of their own, which is zero on all other replicas. So all-reducing
  // their bits as integers is exact, in any order. The ranks of a tensor-parallel group all have the same loss, so only
  // the first contributes.
  const at::Tensor rows = squares.new_zeros({groups_.data->size(), terms.numel()});
  if (groups_.tensor->rank() == 0) rows[groups_.data->rank()].copy_(terms.view(at::kLong));
  const at::Tensor sums = at::cat({squares, rows.view(-1)});
  for (Group* group : {groups_.tensor.get(), groups_.data.get()}) {
    if (group->size() > 1) SLUICE_RETURN_IF_ERROR(group->Run(AllReduce(sums)));
  }
  // Along the pipeline, the sums go through its first rank, to which all the others are connected. The messages' labels
  // also catch a rank that has made a different call.
  Communicator& pipeline = groups_.pipeline->communicator();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank, GatherValues(pipeline, "share of the step's totals", sums));
  // Several stages may add to one term, so along the pipeline the terms are added as the doubles that they are.
  const auto terms_in = [&](const at::Tensor& all) { return all.slice(0, squares.numel()).view(at::kDouble); };
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    sums.slice(0, 0, squares.numel()).add_(by_rank[rank].toTensor().slice(0, 0, squares.numel()));
    terms_in(sums).add_(terms_in(by_rank[rank].toTensor()));
  }
  SLUICE_ASSIGN_OR_RETURN(const Value numbers,
                          BroadcastValue(pipeline, "the step's totals",
                                         pipeline.rank() == 0 ? Value(Finish(sums, scaling).numbers) : Value()));
  return StepTotals{numbers.toTensor()};
}

StepTotals StepReducer::Finish(const at::Tensor& sums, const StepScaling& scaling) const {
  const at::Tensor squared_norm = TotalOfSquares(sums.slice(0, 0, bin_units_.numel()), bin_units_);
  const at::Tensor terms = sums.slice(0, bin_units_.numel()).view(at::kDouble).view({groups_.data->size(), -1}).sum(0);
  at::Tensor divisor = scaling.mean ? terms[1].mul(scaling.loss_scale) : terms.new_full({}, scaling.loss_scale);
  const at::Tensor norm = squared_norm.sqrt().div_(divisor.abs());
  // The margin is that of PyTorch's clip_grad_norm_.
  if (scaling.clip_norm != 0) divisor.mul_(norm.add(1e-6).div_(scaling.clip_norm).clamp_min_(1));
  divisor.masked_fill_(norm.lt(INFINITY).logical_not_(), NAN);
  return {at::cat({at::stack({squared_norm, norm, divisor}), terms})};
}

}  // namespace sluice
