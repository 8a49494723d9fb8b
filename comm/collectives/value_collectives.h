// Collectives over any value. They are messages through one rank, so they suit values that are small or rare. `label`
// says what the value is, as for SendValue().

#ifndef SLUICE_COMM_COLLECTIVES_VALUE_COLLECTIVES_H_
#define SLUICE_COMM_COLLECTIVES_VALUE_COLLECTIVES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/comm/value.h"

namespace sluice {

// Returns every rank's value on rank 0, and nothing elsewhere.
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
