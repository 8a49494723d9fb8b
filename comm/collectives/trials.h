// Times operations on a group, and checks what they deliver.

#ifndef SLUICE_COMM_COLLECTIVES_TRIALS_H_
#define SLUICE_COMM_COLLECTIVES_TRIALS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/comm/collectives/profile.h"

namespace sluice {

// "transfer", which goes back and forth between the first rank and the last, and the collectives.
std::vector<std::string> TrialOperations();

// Collective over two or more ranks. Repeats one of those on float32 tensors of about `bytes` for about a quarter of a
// second. A wrong value, in the first call or the last, is kDataLoss.
absl::StatusOr<CommProfile::Row> RunTrial(Group& group, const std::string& operation, int64_t bytes);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_TRIALS_H_
