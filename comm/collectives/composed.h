// Collectives built from point-to-point sends and receives, which work on every back end.

#ifndef SLUICE_COMM_COLLECTIVES_COMPOSED_H_
#define SLUICE_COMM_COLLECTIVES_COMPOSED_H_

#include "absl/status/status.h"
#include "sluice/comm/collectives/collective.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// Runs a collective that has passed Collective::Check() and whose tensors are contiguous. Each element is reduced in
// rank order, so the result's bits depend neither on the element's position nor on the tensor's size. bf16 and fp16 are
// accumulated in fp32.
absl::Status RunComposed(Communicator& communicator, const Collective& operation);

// Compares this rank's operation with that of every other rank involved, before any data moves. A mismatch gives
// kFailedPrecondition, with a message that shows both operations. On a GPU the check blocks the host.
absl::Status CheckAgreement(Communicator& communicator, const Collective& operation);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COMPOSED_H_
