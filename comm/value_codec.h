// Sends values. A value's structure is a protobuf header, and only tensor bytes are payload.
#ifndef SLUICE_COMM_VALUE_CODEC_H_
#define SLUICE_COMM_VALUE_CODEC_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/comm/value.h"

namespace sluice {

// Call it once, for the value. Its tensors are leaves, which require a gradient if the sender's did.
using PendingValue = std::function<absl::StatusOr<Value>()>;

// As Communicator::Send() and Receive(). `label` says what the value is. If the two sides' labels differ, the ranks are
// out of step, and the receiver gets an error that shows both. A value may be nested 32 deep.
absl::Status SendValue(Communicator& communicator, int peer, const std::string& label, const Value& value);
absl::StatusOr<PendingValue> PostReceiveValue(Communicator& communicator, int peer, std::string label);

// Posts a receive and waits for it.
absl::StatusOr<Value> ReceiveValue(Communicator& communicator, int peer, std::string label);

// The halves of those that need no communicator.
absl::StatusOr<Message> EncodeValue(const std::string& label, const Value& value);
absl::StatusOr<Value> DecodeValue(Message message, int peer, const std::string& label);

}  // namespace sluice

#endif  // SLUICE_COMM_VALUE_CODEC_H_
