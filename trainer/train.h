// Runs a whole job on one rank, from resuming to the export.

#ifndef SLUICE_TRAINER_TRAIN_H_
#define SLUICE_TRAINER_TRAIN_H_

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "sluice/rpc/session.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Collective. Resumes from the newest checkpoint in the output folder, if there is one. Then it trains or serves a
// driver, exports the model and leaves the session. The time limit counts from `started`. Returns the job's first
// failure, or Stopped().
absl::Status Train(JobSpec job, Session& session, absl::Time started = absl::Now());

}  // namespace sluice

#endif  // SLUICE_TRAINER_TRAIN_H_
