// Benchmarks communication on a group, and checks the results.

#ifndef SLUICE_COMM_COLLECTIVES_TRIALS_H_
#define SLUICE_COMM_COLLECTIVES_TRIALS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/comm/collectives/profile.h"

namespace sluice {

// Returns the names that BenchmarkCollective() accepts: the collectives, and "transfer", which is a ping-pong between
// the first rank and the last.
std::vector<std::string> TrialOperations();

// Repeats one of TrialOperations() on fp32 tensors of about `bytes` for about a quarter of a second, and returns the
// timing. All ranks of the group must call it, and there must be at least two. Returns kDataLoss if the first call or
// the last delivers a wrong value.
// `ends` chooses two other ranks for a transfer.
absl::StatusOr<CommProfile::Row> BenchmarkCollective(Group& group, const std::string& operation, int64_t bytes,
                                                     std::optional<std::pair<int, int>> ends = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_TRIALS_H_
