#include "sluice/comm/collectives/coalesced.h"

#include <algorithm>
#include <set>
#include <span>

#include "ATen/ops/zeros.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/runtime/exceptions.h"
#include "torch/nn/module.h"

namespace sluice {
namespace {

// The tensor's size rounded up to 16 bytes, so that the next tensor in the buffer is aligned, whatever its dtype.
int64_t PaddedBytes(const at::Tensor& tensor) { return static_cast<int64_t>((tensor.nbytes() + 15) / 16 * 16); }

absl::Status CheckSameLists(Group& group, const std::vector<at::Tensor>& tensors, int root, int64_t buffer_bytes) {
  c10::List<std::string> own(
      {absl::StrCat(tensors.size(), " tensors from rank ", root, " through ", buffer_bytes, " bytes")});
  for (const at::Tensor& tensor : tensors)
    own.push_back(absl::StrCat(DescribeTensors(tensor), " at position ", own.size() - 1));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> lists,
                          GatherValues(group.communicator(), "the list to broadcast", own));
  std::string verdict;
  for (int rank = 1; rank < std::ssize(lists) && verdict.empty(); ++rank) {
    const auto [first, other] = std::ranges::mismatch(lists[0].toListRef(), lists[rank].toListRef());
    if (first == lists[0].toListRef().end()) continue;
    verdict =
        absl::StrCat("the ranks disagree: rank ", group.communicator().GlobalRank(0), " has ", first->toStringRef(),
                     ", but rank ", group.communicator().GlobalRank(rank), " has ", other->toStringRef());
  }
  SLUICE_ASSIGN_OR_RETURN(const Value shared, BroadcastValue(group.communicator(), "the check of the lists", verdict));
  return shared.toStringRef().empty() ? absl::OkStatus() : absl::FailedPreconditionError(shared.toStringRef());
}

absl::Status BroadcastPacked(Group& group, std::span<const at::Tensor> tensors, int64_t bytes, int root) {
  if (tensors.size() == 1 && tensors[0].device() == group.device() && tensors[0].is_contiguous())
    return group.Run(Broadcast(tensors[0], root));
  const at::Tensor buffer = at::zeros({bytes}, at::device(group.device()).dtype(at::kByte));
  std::vector<at::Tensor> places;
  for (int64_t offset = 0; const at::Tensor& tensor : tensors) {
    places.push_back(buffer.narrow(0, offset, static_cast<int64_t>(tensor.nbytes()))
                         .view(tensor.scalar_type())
                         .view(tensor.sizes()));
    if (group.rank() == root) places.back().copy_(tensor);
    offset += PaddedBytes(tensor);
  }
  SLUICE_RETURN_IF_ERROR(group.Run(Broadcast(buffer, root)));
  for (size_t i = 0; i < tensors.size() && group.rank() != root; ++i) tensors[i].copy_(places[i]);
  return absl::OkStatus();
}

}  // namespace

absl::Status BroadcastCoalesced(Group& group, const std::vector<at::Tensor>& tensors, int root, int64_t buffer_bytes) {
  return CatchExceptions([&] {
    const at::NoGradGuard no_graph;
    SLUICE_RETURN_IF_ERROR(CheckSameLists(group, tensors, root, buffer_bytes));
    for (std::span<const at::Tensor> rest = tensors; !rest.empty();) {
      size_t count = 1;
      int64_t bytes = PaddedBytes(rest[0]);
      while (count < rest.size() && bytes + PaddedBytes(rest[count]) <= buffer_bytes)
        bytes += PaddedBytes(rest[count++]);
      SLUICE_RETURN_IF_ERROR(BroadcastPacked(group, rest.first(count), bytes, root));
      rest = rest.subspan(count);
    }
    return absl::OkStatus();
  });
}

absl::Status SyncModule(Group& group, const torch::nn::Module& module, int root, int64_t buffer_bytes) {
  std::vector<at::Tensor> tensors = module.parameters();
  for (const at::Tensor& buffer : module.buffers()) tensors.push_back(buffer);
  // A tied weight is broadcast only once.
  std::set<const c10::TensorImpl*> seen;
  std::erase_if(tensors, [&](const at::Tensor& tensor) {
    return !tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return BroadcastCoalesced(group, tensors, root, buffer_bytes);
}

}  // namespace sluice
