// The collectives of every back end, composed from its sends and receives.

#ifndef SLUICE_COMM_COLLECTIVES_COMPOSED_H_
#define SLUICE_COMM_COLLECTIVES_COMPOSED_H_

#include "absl/status/status.h"
#include "sluice/comm/collectives/collective.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// Runs a checked collective on contiguous tensors. Each element is reduced over the ranks in their order, so its bits
// depend neither on its place in the tensor nor on the tensor's size. 16-bit floats are summed in float32.
absl::Status RunComposed(Communicator& communicator, const Collective& operation);

// Compares this rank's operation with that of each rank that it involves, before any data moves. A difference is
// kFailedPrecondition, with both sides. On a GPU it blocks the host.
absl::Status CheckAgreement(Communicator& communicator, const Collective& operation);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COMPOSED_H_
