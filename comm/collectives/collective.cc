#include "sluice/comm/collectives/collective.h"

#include <array>

#include "ATen/MemoryOverlap.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

using Kind = Collective::Kind;

bool Reduces(Kind kind) { return kind == Kind::kAllReduce || kind == Kind::kReduceScatter; }

template <typename... Pieces>
absl::Status Misuse(const Pieces&... pieces) {
  return absl::FailedPreconditionError(absl::StrCat(pieces...));
}

absl::Status CheckTensors(const Collective& operation, at::Device device) {
  const at::Tensor* first = nullptr;
  for (const std::vector<at::Tensor>* list : {&operation.inputs, &operation.outputs}) {
    for (const at::Tensor& tensor : *list) {
      if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized())
        return Misuse("only dense tensors can be used");
      if (tensor.device() != device)
        return Misuse("a tensor is on ", tensor.device().str(), ", but the group is on ", device.str());
      if (list == &operation.outputs && at::has_internal_overlap(tensor) == at::MemOverlap::Yes)
        return Misuse("an expanded tensor cannot be written to");
      if (first == nullptr) first = &tensor;
      if (tensor.scalar_type() != first->scalar_type())
        return Misuse(DescribeTensors(*first), " and ", DescribeTensors(tensor), " differ in dtype");
    }
  }
  if (first == nullptr || !Reduces(operation.kind)) return absl::OkStatus();
  const bool orders = operation.reduction == Reduction::kMin || operation.reduction == Reduction::kMax;
  if ((first->scalar_type() == at::kBool && operation.reduction == Reduction::kMean) ||
      (first->is_complex() && orders)) {
    return Misuse("this reduction is not defined on ", DescribeTensors(*first));
  }
  return absl::OkStatus();
}

// Returns this rank's shard of a list, or of a single tensor that stands for a list.
absl::StatusOr<at::Tensor> OwnPart(const std::vector<at::Tensor>& tensors, int rank, int ranks) {
  if (tensors.size() != 1 && std::ssize(tensors) != ranks)
    return Misuse("a list of ", tensors.size(), " tensors does not fit ", ranks, " ranks");
  if (std::ssize(tensors) != ranks && tensors[0].dim() == 0)
    return Misuse("a 0-dimensional tensor cannot be split across ranks");
  return PartsOf(tensors, ranks)[rank];
}

absl::Status CheckShapes(const Collective& operation, int rank, int ranks) {
  const Kind kind = operation.kind;
  const bool many_in = kind == Kind::kReduceScatter || kind == Kind::kAllToAll;
  const bool many_out = kind == Kind::kAllGather || kind == Kind::kAllToAll;
  if ((!many_in && operation.inputs.size() != (kind == Kind::kBarrier || kind == Kind::kReceive ? 0 : 1)) ||
      (!many_out && operation.outputs.size() != (kind == Kind::kBarrier || kind == Kind::kSend ? 0 : 1))) {
    return Misuse("it has the wrong number of tensors");
  }
  if (kind == Kind::kBarrier || kind == Kind::kSend || kind == Kind::kReceive) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor from,
                          many_in ? OwnPart(operation.inputs, rank, ranks) : operation.inputs[0]);
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor to,
                          many_out ? OwnPart(operation.outputs, rank, ranks) : operation.outputs[0]);
  if (from.numel() == to.numel()) return absl::OkStatus();
  return Misuse("this rank's shard is ", DescribeTensors(from), " in the input but ", DescribeTensors(to),
                " in the output");
}

}  // namespace

std::string Collective::Name() const {
  constexpr std::array kKinds = {"barrier",        "broadcast",  "all-reduce", "all-gather",
                                 "reduce-scatter", "all-to-all", "send",       "receive"};
  constexpr std::array kReductions = {" (sum)", " (mean)", " (min)", " (max)"};
  return absl::StrCat(kKinds[static_cast<int>(kind)], Reduces(kind) ? kReductions[static_cast<int>(reduction)] : "");
}

absl::Status Collective::Check(int rank, int ranks, at::Device device) const {
  absl::Status status = CheckTensors(*this, device);
  if (status.ok()) status = CheckShapes(*this, rank, ranks);
  if (peer < 0 || peer >= ranks || (peer == rank && (kind == Kind::kSend || kind == Kind::kReceive))) {
    status = Misuse("rank ", rank, " of ", ranks, " has no peer ", peer);
  }
  return status.ok() ? status : WithContext(status, Name());
}

std::string Collective::Signature(int rank, int ranks, int other) const {
  std::string text;
  const auto passage = [](const at::Tensor& tensor, int from, int to) {
    return absl::StrCat(DescribeTensors(tensor), " from ", from, " to ", to);
  };
  switch (kind) {
    case Kind::kBarrier:
      text = Name();
      break;
    case Kind::kSend:
      text = "transfer of " + passage(inputs[0], rank, other);
      break;
    case Kind::kReceive:
      text = "transfer of " + passage(outputs[0], other, rank);
      break;
    case Kind::kAllToAll: {
      // The signature covers only this pair's shards, since no other rank knows their sizes.
      const std::string out = passage(PartsOf(inputs, ranks)[other].flatten(), rank, other);
      const std::string in = passage(PartsOf(outputs, ranks)[other].flatten(), other, rank);
      text = absl::StrCat(Name(), " of ", rank < other ? out : in, " and ", rank < other ? in : out);
      break;
    }
    case Kind::kAllGather:
    case Kind::kReduceScatter:
      text = absl::StrCat(Name(), " of ", DescribeTensors(kind == Kind::kAllGather ? outputs : inputs));
      break;
    default:
      text = absl::StrCat(Name(), " of ", DescribeTensors(inputs),
                          kind == Kind::kBroadcast ? absl::StrCat(" from ", peer) : "");
  }
  return label.empty() ? text : absl::StrCat(text, " for ", label);
}

Collective Barrier() { return {}; }

Collective Broadcast(const at::Tensor& tensor, int root) {
  return {.kind = Kind::kBroadcast, .inputs = {tensor}, .outputs = {tensor}, .peer = root};
}

Collective AllReduce(const at::Tensor& tensor, Reduction reduction) { return AllReduce(tensor, tensor, reduction); }

Collective AllReduce(const at::Tensor& input, const at::Tensor& output, Reduction reduction) {
  return {Kind::kAllReduce, {input}, {output}, reduction};
}

Collective AllGather(const at::Tensor& input, std::vector<at::Tensor> outputs) {
  return {Kind::kAllGather, {input}, std::move(outputs)};
}

Collective ReduceScatter(std::vector<at::Tensor> inputs, const at::Tensor& output, Reduction reduction) {
  return {Kind::kReduceScatter, std::move(inputs), {output}, reduction};
}

Collective AllToAll(std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs) {
  return {Kind::kAllToAll, std::move(inputs), std::move(outputs)};
}

Collective Send(const at::Tensor& tensor, int peer) { return {.kind = Kind::kSend, .inputs = {tensor}, .peer = peer}; }

Collective Receive(const at::Tensor& tensor, int peer) {
  return {.kind = Kind::kReceive, .outputs = {tensor}, .peer = peer};
}

std::vector<at::Tensor> PartsOf(const std::vector<at::Tensor>& tensors, int ranks) {
  return std::ssize(tensors) == ranks ? tensors : tensors[0].detach().tensor_split(ranks);
}

std::string DescribeTensors(at::TensorList tensors) {
  std::string text;
  for (const at::Tensor& tensor : tensors) {
    absl::StrAppend(&text, text.empty() ? c10::getDtypeNames(tensor.scalar_type()).first : " + ", "[",
                    absl::StrJoin(tensor.sizes(), ", "), "]");
  }
  return text;
}

}  // namespace sluice
