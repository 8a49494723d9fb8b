#include "sluice/comm/sharding/partition.h"

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/sharding/sharded_tensor.h"

namespace sluice {

absl::Status Partition::Check(at::IntArrayRef shape, int ranks) const {
  if (dim < 0 || dim >= std::ssize(shape) || sections < 1 || unit < 1 || shape[dim] % (sections * unit) != 0) {
    return BadInput("its partition does not fit its shape [", absl::StrJoin(shape, ", "), "]");
  }
  const int64_t units = shape[dim] / (sections * unit);
  if (units >= ranks) return absl::OkStatus();
  return BadInput("it has only ", Count(units, "part"), " of size ", unit, " to spread over ", Count(ranks, "rank"));
}

std::vector<int64_t> Partition::ViewShape(at::IntArrayRef shape) const {
  std::vector<int64_t> view = shape.vec();
  view[dim] = unit;
  view.insert(view.begin() + dim, {sections, shape[dim] / (sections * unit)});
  return view;
}

Range Partition::RangeOf(at::IntArrayRef shape, int rank, int ranks) const {
  const Range units = shard_spec().Boxes(ViewShape(shape), ranks).value()[rank][dim + 1];
  return {units.start * unit, units.end * unit};
}

std::vector<int64_t> Partition::LocalShape(at::IntArrayRef shape, int rank, int ranks) const {
  std::vector<int64_t> local = shape.vec();
  local[dim] = sections * RangeOf(shape, rank, ranks).size();
  return local;
}

at::Tensor Partition::PartOf(const at::Tensor& whole, int rank, int ranks) const {
  const Range range = RangeOf(whole.sizes(), rank, ranks);
  return whole.unflatten(dim, {sections, -1}).slice(dim + 1, range.start, range.end).flatten(dim, dim + 1);
}

void Partition::Place(const at::Tensor& part, const at::Tensor& whole, int rank, int ranks) const {
  const Range range = RangeOf(whole.sizes(), rank, ranks);
  whole.unflatten(dim, {sections, -1})
      .slice(dim + 1, range.start, range.end)
      .copy_(part.unflatten(dim, {sections, -1}));
}

absl::StatusOr<at::Tensor> Partition::Join(Group& group, const at::Tensor& local, at::IntArrayRef shape) const {
  const ShardedTensor units{local.unflatten(dim, {sections, -1, unit}), ViewShape(shape), shard_spec()};
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor whole, Gather(group, units));
  return whole.view(shape);
}

}  // namespace sluice
