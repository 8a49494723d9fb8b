// Packs a Message into a header and payload tensors, and unpacks it again. All transports share this code.
#ifndef SLUICE_COMM_MESSAGE_HEADER_H_
#define SLUICE_COMM_MESSAGE_HEADER_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// Returns kFailedPrecondition unless `peer` is another rank of the communicator's group.
absl::Status CheckPeer(const Communicator& communicator, int peer);

// Returns the serialized header of `message`, and leaves in `message` only the tensors whose bytes the transport has to
// send, made contiguous. Empty tensors are dropped, and a CPU tensor travels inside the header if it is small or
// `device` is not the CPU. Returns kFailedPrecondition for a tensor that cannot be sent, and kOutOfRange if the header
// would exceed 256 MiB.
absl::StatusOr<std::string> PackMessage(Message& message, at::Device device);

struct UnpackedMessage {
  Message message;
  // The tensors of `message` that the transport still has to receive into, in order.
  std::vector<at::Tensor> to_fill;
};

// Allocates the tensors that a header describes, on the current stream. Returns kDataLoss if the header is malformed.
absl::StatusOr<UnpackedMessage> UnpackMessage(std::string_view header, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_MESSAGE_HEADER_H_
