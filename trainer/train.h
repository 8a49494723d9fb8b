#ifndef SLUICE_TRAINER_TRAIN_H_
#define SLUICE_TRAINER_TRAIN_H_

#include "absl/status/status.h"
#include "sluice/rpc/session.h"
#include "sluice/trainer/job.h"

namespace sluice {

// The built-in loop, for every rank: trains, exports the model and leaves the session. Rank 0, which must have claimed
// the output folder, writes there and to standard output. Returns the job's first failure.
absl::Status Train(const Job& job, Session& session);

}  // namespace sluice

#endif  // SLUICE_TRAINER_TRAIN_H_
