// Collectives over values, composed from send and receive. They pass through rank 0, and suit small values.
#ifndef SLUICE_COMM_COLLECTIVES_H_
#define SLUICE_COMM_COLLECTIVES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/comm/value.h"

namespace sluice {

// Returns every rank's value on rank 0, and nothing elsewhere.
absl::StatusOr<std::vector<Value>> GatherValues(Communicator& communicator, const std::string& label,
                                                const Value& value);

// Returns rank 0's value everywhere.
absl::StatusOr<Value> BroadcastValue(Communicator& communicator, const std::string& label, const Value& value);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_H_
