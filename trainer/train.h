#ifndef SLUICE_TRAINER_TRAIN_H_
#define SLUICE_TRAINER_TRAIN_H_

#include "absl/status/status.h"
#include "sluice/rpc/session.h"
#include "sluice/trainer/job.h"

namespace sluice {

// For every rank: runs the built-in loop or serves a driver, as the job's purpose is, then exports the model and leaves
// the session. Rank 0 writes to the output folder and to standard output. It goes on from the newest
// checkpoint there. Returns the job's first failure, or Stopped().
absl::Status Train(Job job, Session& session);

}  // namespace sluice

#endif  // SLUICE_TRAINER_TRAIN_H_
