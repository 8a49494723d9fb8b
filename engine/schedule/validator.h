// The checks that every schedule passes before it runs, whoever made it. Failures are bad input.
#ifndef SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
#define SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_

#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/transfers.h"

namespace sluice {

// Checks that each stage, on its own rank, does for each microbatch one F and either one B or one I and one W, and
// does each of these in microbatch order, on which bit-identical gradients depend.
absl::Status CheckActions(const Schedule& schedule);

// Proves that the programs end even if every send and receive blocks, unbuffered, until its peer posts the match. If
// not, the error gives each rank's blocked instruction.
absl::Status CheckPrograms(const Schedule& schedule, const std::vector<Program>& programs);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
