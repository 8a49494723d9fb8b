#include "sluice/comm/message_header.h"

#include <cstring>
#include <utility>

#include "ATen/ops/empty.h"
#include "sluice/base/status.h"
#include "sluice/proto/value.pb.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {

// Up to this size, copying a tensor into the header costs less than a transfer of its own.
constexpr size_t kInlineBytes = 2048;

// The limit on a header's size, including the note and the inlined tensors.
constexpr size_t kMaxHeaderBytes = 256 << 20;
constexpr int kMaxDimensions = 64;

absl::Status CheckPeer(const Communicator& communicator, int peer) {
  if (peer >= 0 && peer < communicator.size() && peer != communicator.rank()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", communicator.rank(), " of ", communicator.size(), " has no peer ", peer));
}

absl::StatusOr<std::string> PackMessage(Message& message, at::Device device) {
  return CatchExceptions([&]() -> absl::StatusOr<std::string> {
    proto::MessageHeader header;
    header.set_note(std::move(message.note));
    for (const at::Tensor& given : std::exchange(message.tensors, {})) {
      if (!given.defined() || given.layout() != at::kStrided || given.is_nested() || given.is_quantized() ||
          given.dim() > kMaxDimensions) {
        return absl::FailedPreconditionError("only dense tensors can be sent, of at most 64 dimensions");
      }
      if (!given.is_cpu() && given.device() != device) {
        return absl::FailedPreconditionError(
            absl::StrCat("a tensor on ", given.device().str(), " cannot be sent by a rank on ", device.str()));
      }
      at::Tensor tensor = given.detach().resolve_conj().resolve_neg().contiguous();
      proto::TensorHeader& entry = *header.add_tensors();
      entry.set_dtype(static_cast<int>(tensor.scalar_type()));
      entry.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
      if (tensor.is_cpu() && (!device.is_cpu() || tensor.nbytes() <= kInlineBytes)) {
        entry.set_host_data(std::string_view(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()));
      } else if (tensor.numel() > 0) {
        message.tensors.push_back(std::move(tensor));
      }
    }
    if (header.ByteSizeLong() > kMaxHeaderBytes)
      return absl::OutOfRangeError("a message's metadata and CPU tensors may total at most 256 MiB");
    return header.SerializeAsString();
  });
}

absl::StatusOr<UnpackedMessage> UnpackMessage(std::string_view bytes, at::Device device) {
  return CatchExceptions([&]() -> absl::StatusOr<UnpackedMessage> {
    const auto damaged = [] { return absl::DataLossError("received a damaged message header"); };
    proto::MessageHeader header;
    if (bytes.size() > kMaxHeaderBytes || !header.ParseFromString(bytes)) return damaged();
    UnpackedMessage unpacked;
    unpacked.message.note = std::move(*header.mutable_note());
    for (const proto::TensorHeader& entry : header.tensors()) {
      if (entry.dtype() < 0 || entry.dtype() >= static_cast<int>(at::ScalarType::Undefined) ||
          c10::isQIntType(static_cast<at::ScalarType>(entry.dtype())) || entry.shape_size() > kMaxDimensions) {
        return damaged();
      }
      const at::Tensor tensor = at::empty(
          at::IntArrayRef(entry.shape().data(), entry.shape().size()),
          at::device(entry.has_host_data() ? at::kCPU : device).dtype(static_cast<at::ScalarType>(entry.dtype())));
      unpacked.message.tensors.push_back(tensor);
      if (tensor.numel() == 0) continue;
      if (!entry.has_host_data()) {
        unpacked.to_fill.push_back(tensor);
        continue;
      }
      if (entry.host_data().size() != tensor.nbytes()) return damaged();
      std::memcpy(tensor.mutable_data_ptr(), entry.host_data().data(), tensor.nbytes());
    }
    return unpacked;
  });
}

}  // namespace sluice
