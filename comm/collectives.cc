#include "sluice/comm/collectives.h"

#include "sluice/base/status.h"
#include "sluice/comm/value_codec.h"

namespace sluice {

absl::StatusOr<std::vector<Value>> GatherValues(Communicator& communicator, const std::string& label,
                                                const Value& value) {
  if (communicator.rank() != 0) {
    SLUICE_RETURN_IF_ERROR(SendValue(communicator, 0, label, value));
    return std::vector<Value>();
  }
  std::vector<Value> values(communicator.size(), value);
  for (int peer = 1; peer < communicator.size(); ++peer) {
    SLUICE_ASSIGN_OR_RETURN(values[peer], ReceiveValue(communicator, peer, label));
  }
  return values;
}

absl::StatusOr<Value> BroadcastValue(Communicator& communicator, const std::string& label, const Value& value) {
  if (communicator.rank() != 0) return ReceiveValue(communicator, 0, label);
  for (int peer = 1; peer < communicator.size(); ++peer)
    SLUICE_RETURN_IF_ERROR(SendValue(communicator, peer, label, value));
  return value;
}

}  // namespace sluice
