// Puts what all ranks computed on one time line, in the JSON that Perfetto and chrome://tracing open.

#ifndef SLUICE_ENGINE_TRACE_H_
#define SLUICE_ENGINE_TRACE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/runtime/busy_timer.h"

namespace sluice {

// Collective. Returns the trace on rank 0, and an empty string elsewhere. Each rank's clock is aligned with rank 0's by
// the quickest of a few round trips, so it is off by at most half of that round trip.
absl::StatusOr<std::string> MergeTraces(Communicator& world, const std::vector<BusyTimer::Span>& own);

}  // namespace sluice

#endif  // SLUICE_ENGINE_TRACE_H_
