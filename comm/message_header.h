// What every transport does to a message before and after the wire.
#ifndef SLUICE_COMM_MESSAGE_HEADER_H_
#define SLUICE_COMM_MESSAGE_HEADER_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

absl::Status CheckPeer(const Communicator& communicator, int peer);

// Describes `message`, and leaves in it only the tensors whose bytes the transport has to carry, made contiguous. An
// empty tensor needs no carrying, and a CPU tensor travels inside the header if it is small or `device` is not the CPU.
absl::StatusOr<std::string> PackMessage(Message& message, at::Device device);

struct UnpackedMessage {
  Message message;
  // Those of its tensors that the transport has yet to fill, in order.
  std::vector<at::Tensor> to_fill;
};

// Allocates the tensors that a header describes, on the current stream.
absl::StatusOr<UnpackedMessage> UnpackMessage(std::string_view header, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_MESSAGE_HEADER_H_
