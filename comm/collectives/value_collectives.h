// Gather, all-gather and broadcast for any Value, like PyTorch's object collectives. All messages go through one rank,
// so these functions suit values that are small or rarely sent. `label` says what the value is, and must be the same on
// all ranks.

#ifndef SLUICE_COMM_COLLECTIVES_VALUE_COLLECTIVES_H_
#define SLUICE_COMM_COLLECTIVES_VALUE_COLLECTIVES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/comm/value.h"

namespace sluice {

// Returns every rank's value on rank 0, and an empty list on the other ranks.
absl::StatusOr<std::vector<Value>> GatherValues(Communicator& communicator, const std::string& label,
                                                const Value& value);

// Returns every rank's value everywhere.
absl::StatusOr<std::vector<Value>> AllGatherValues(Communicator& communicator, const std::string& label,
                                                   const Value& value);

// Returns the root's value everywhere.
absl::StatusOr<Value> BroadcastValue(Communicator& communicator, const std::string& label, const Value& value,
                                     int root = 0);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_VALUE_COLLECTIVES_H_
