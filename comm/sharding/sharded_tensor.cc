#include "sluice/comm/sharding/sharded_tensor.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

std::vector<int64_t> ShapeOf(const Box& box) {
  std::vector<int64_t> shape(box.size());
  std::ranges::transform(box, shape.begin(), &Range::size);
  return shape;
}

// `tensor` holds the box `held`. Returns the view of its elements that also lie in the box `other`.
at::Tensor Overlap(at::Tensor tensor, const Box& held, const Box& other) {
  for (int dim = 0; dim < std::ssize(held); ++dim) {
    const auto place = [&](int64_t index) { return std::max<int64_t>(0, index - held[dim].start); };
    tensor = tensor.slice(dim, place(other[dim].start), place(other[dim].end));
  }
  return tensor;
}

// The shard that each rank holds.
struct Spread {
  std::vector<Box> boxes;
  bool replicated = false;
};

at::Tensor Move(Group& group, const at::Tensor& local, const Spread& from, const Spread& to, const std::string& label) {
  const Box& had = from.boxes[group.rank()];
  const Box& wanted = to.boxes[group.rank()];
  if (from.replicated || from.boxes == to.boxes) return Overlap(local, had, wanted).clone(at::MemoryFormat::Contiguous);
  const at::Tensor result = local.new_empty(ShapeOf(wanted));
  Collective operation = AllToAll({}, {});
  operation.label = label;
  for (int peer = 0; peer < group.size(); ++peer) {
    operation.inputs.push_back(Overlap(local, had, to.boxes[peer]));
    operation.outputs.push_back(Overlap(result, wanted, from.boxes[peer]));
  }
  ThrowIfError(group.Run(operation));
  return result;
}

}  // namespace

absl::StatusOr<ShardedTensor> Shard(Group& group, const at::Tensor& whole, ShardSpec spec) {
  return Reshard(group, {whole, whole.sizes().vec(), ShardSpec::Replicated()}, std::move(spec));
}

absl::StatusOr<at::Tensor> Gather(Group& group, const ShardedTensor& tensor) {
  SLUICE_ASSIGN_OR_RETURN(const ShardedTensor whole, Reshard(group, tensor, ShardSpec::Replicated()));
  return whole.local;
}

absl::StatusOr<ShardedTensor> Reshard(Group& group, const ShardedTensor& tensor, ShardSpec spec) {
  Spread from{.replicated = tensor.spec.cuts.empty()};
  Spread to{.replicated = spec.cuts.empty()};
  SLUICE_ASSIGN_OR_RETURN(from.boxes, tensor.spec.Boxes(tensor.shape, group.size()));
  SLUICE_ASSIGN_OR_RETURN(to.boxes, spec.Boxes(tensor.shape, group.size()));
  const std::string label = absl::StrCat("a sharded [", absl::StrJoin(tensor.shape, ", "), "]");
  return CatchExceptions([&]() -> absl::StatusOr<ShardedTensor> {
    if (const std::vector<int64_t> expected = ShapeOf(from.boxes[group.rank()]);
        tensor.local.sizes() != at::IntArrayRef(expected)) {
      return absl::FailedPreconditionError(absl::StrCat("this rank's part of ", label, " is [",
                                                        absl::StrJoin(expected, ", "), "], not ",
                                                        DescribeTensors(tensor.local)));
    }
    const auto forward = [&] { return Move(group, tensor.local, from, to, label); };
    const auto backward = [&group, from, to, label](const at::Tensor& gradient, const at::Tensor&) {
      return Move(group, gradient, to, from, label);
    };
    return ShardedTensor{WithGradientRule(tensor.local, forward, {backward}), tensor.shape, std::move(spec)};
  });
}

}  // namespace sluice
