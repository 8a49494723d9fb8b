#include "sluice/comm/sharding/partition.h"

#include <array>

#include "ATen/ops/cat.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/sharding/sharded_tensor.h"

namespace sluice {
namespace {

// The size of one unit of every section together.
int64_t UnitOfAll(const Partition& partition) {
  return (partition.first_section + partition.sections - 1) * partition.unit;
}

// Return the first section and the other sections: their partitions, and their views of a whole parameter or a shard.
std::array<Partition, 2> SplitFirst(const Partition& of) {
  return {Partition{of.dim, 1, of.first_section * of.unit}, Partition{of.dim, of.sections - 1, of.unit}};
}
std::vector<at::Tensor> SplitFirst(const Partition& of, const at::Tensor& tensor) {
  return tensor.tensor_split(at::IntArrayRef{tensor.size(of.dim) / UnitOfAll(of) * of.first_section * of.unit}, of.dim);
}

}  // namespace

absl::Status Partition::Check(at::IntArrayRef shape, int ranks) const {
  if (dim < 0 || dim >= std::ssize(shape) || sections < 1 || unit < 1 || first_section < 1 ||
      (first_section > 1 && sections == 1) || shape[dim] % UnitOfAll(*this) != 0) {
    return BadInput("its partition does not fit its shape [", absl::StrJoin(shape, ", "), "]");
  }
  const int64_t units = shape[dim] / UnitOfAll(*this);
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
  const Range units = EvenPart(shape[dim] / UnitOfAll(*this), ranks, rank);
  return {units.start * unit, units.end * unit};
}

std::vector<int64_t> Partition::LocalShape(at::IntArrayRef shape, int rank, int ranks) const {
  std::vector<int64_t> local = shape.vec();
  local[dim] = (first_section + sections - 1) * RangeOf(shape, rank, ranks).size();
  return local;
}

at::Tensor Partition::PartOf(const at::Tensor& whole, int rank, int ranks) const {
  if (first_section > 1) {
    std::vector<at::Tensor> parts = SplitFirst(*this, whole);
    for (int i = 0; i < 2; ++i) parts[i] = SplitFirst(*this)[i].PartOf(parts[i], rank, ranks);
    return at::cat(parts, dim);
  }
  const Range range = RangeOf(whole.sizes(), rank, ranks);
  return whole.unflatten(dim, {sections, -1}).slice(dim + 1, range.start, range.end).flatten(dim, dim + 1);
}

void Partition::Place(const at::Tensor& part, const at::Tensor& whole, int rank, int ranks) const {
  if (first_section > 1) {
    for (int i = 0; i < 2; ++i)
      SplitFirst(*this)[i].Place(SplitFirst(*this, part)[i], SplitFirst(*this, whole)[i], rank, ranks);
    return;
  }
  const Range range = RangeOf(whole.sizes(), rank, ranks);
  whole.unflatten(dim, {sections, -1})
      .slice(dim + 1, range.start, range.end)
      .copy_(part.unflatten(dim, {sections, -1}));
}

absl::StatusOr<at::Tensor> Partition::Join(Group& group, const at::Tensor& local, at::IntArrayRef shape) const {
  if (first_section > 1) {
    std::vector<at::Tensor> parts = SplitFirst(*this, local);
    for (int i = 0; i < 2; ++i) {
      const Partition own = SplitFirst(*this)[i];
      std::vector<int64_t> sizes = shape.vec();
      sizes[dim] = shape[dim] / UnitOfAll(*this) * UnitOfAll(own);
      SLUICE_ASSIGN_OR_RETURN(parts[i], own.Join(group, parts[i].contiguous(), sizes));
    }
    return at::cat(parts, dim);
  }
  const ShardedTensor units{local.unflatten(dim, {sections, -1, unit}), ViewShape(shape), shard_spec()};
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor whole, Gather(group, units));
  return whole.view(shape);
}

}  // namespace sluice
