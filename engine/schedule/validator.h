// The checks that every schedule passes before it runs, whoever made it. Failures are bad input.
#ifndef SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
#define SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_

#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/transfers.h"

namespace sluice {

// Checks that each stage runs on its own rank and does, for each microbatch, one F and either one B or one I and one W.
// Each kind of action must also run in microbatch order, because bit-identical gradients depend on that order.
absl::Status CheckActions(const Schedule& schedule);

// Proves that the programs finish even if every send and receive is unbuffered and blocks until the peer posts the
// matching call. If they would deadlock, the error gives each rank's blocked instruction.
absl::Status CheckPrograms(const Schedule& schedule, const std::vector<Program>& programs);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
