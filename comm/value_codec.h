// Sends and receives Values. A value's structure travels as a protobuf header, and only tensor bytes are payload.
#ifndef SLUICE_COMM_VALUE_CODEC_H_
#define SLUICE_COMM_VALUE_CODEC_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/comm/value.h"

namespace sluice {

// A posted receive. Call it once, to wait for the value and get it. The value's tensors are autograd leaves, which
// require a gradient if the sender's did.
using PendingValue = std::function<absl::StatusOr<Value>()>;

// Like Communicator::Send() and Receive(), for a Value. `label` says what the value is. If the two sides' labels
// differ, the ranks are out of step, and the receiver gets a kFailedPrecondition that shows both labels. A value may be
// nested at most 32 deep.
absl::Status SendValue(Communicator& communicator, int peer, const std::string& label, const Value& value);
absl::StatusOr<PendingValue> PostReceiveValue(Communicator& communicator, int peer, std::string label);

// Posts a receive and waits for it.
absl::StatusOr<Value> ReceiveValue(Communicator& communicator, int peer, std::string label);

// Convert a value to a Message and back, as SendValue() and ReceiveValue() do, without a communicator. `peer` only
// names the sender in an error.
absl::StatusOr<Message> EncodeValue(const std::string& label, const Value& value);
absl::StatusOr<Value> DecodeValue(Message message, int peer, const std::string& label);

}  // namespace sluice

#endif  // SLUICE_COMM_VALUE_CODEC_H_
