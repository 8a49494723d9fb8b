#include "sluice/comm/collectives/value_collectives.h"

#include "sluice/base/status.h"
#include "sluice/comm/value_codec.h"

namespace sluice {
namespace {

// Waits for the sends if `value` has tensors, so that the caller may modify them afterwards.
absl::Status FlushTensorsOf(Communicator& communicator, const Value& value) {
  return TensorsOf(value).empty() ? absl::OkStatus() : communicator.Flush();
}

}  // namespace

absl::StatusOr<std::vector<Value>> GatherValues(Communicator& communicator, const std::string& label,
                                                const Value& value) {
  const Session::Interruption waiting(communicator.session(), label);
  if (communicator.rank() != 0) {
    SLUICE_RETURN_IF_ERROR(SendValue(communicator, 0, label, value));
    SLUICE_RETURN_IF_ERROR(FlushTensorsOf(communicator, value));
    return std::vector<Value>();
  }
  std::vector<Value> values(communicator.size(), value);
  for (int peer = 1; peer < communicator.size(); ++peer) {
    SLUICE_ASSIGN_OR_RETURN(values[peer], ReceiveValue(communicator, peer, label));
  }
  return values;
}

absl::StatusOr<std::vector<Value>> AllGatherValues(Communicator& communicator, const std::string& label,
                                                   const Value& value) {
  SLUICE_ASSIGN_OR_RETURN(std::vector<Value> values, GatherValues(communicator, label, value));
  SLUICE_ASSIGN_OR_RETURN(const Value all,
                          BroadcastValue(communicator, label, c10::ivalue::Tuple::create(std::move(values))));
  return all.toTupleRef().elements().vec();
}

absl::StatusOr<Value> BroadcastValue(Communicator& communicator, const std::string& label, const Value& value,
                                     int root) {
  const Session::Interruption waiting(communicator.session(), label);
  if (communicator.rank() != root) return ReceiveValue(communicator, root, label);
  for (int peer = 0; peer < communicator.size(); ++peer) {
    if (peer != root) SLUICE_RETURN_IF_ERROR(SendValue(communicator, peer, label, value));
  }
  SLUICE_RETURN_IF_ERROR(FlushTensorsOf(communicator, value));
  return value;
}

}  // namespace sluice
