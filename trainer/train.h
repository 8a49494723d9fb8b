// Runs a whole job on one rank, from resuming to the export.

#ifndef SLUICE_TRAINER_TRAIN_H_
#define SLUICE_TRAINER_TRAIN_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "sluice/rpc/session.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Collective. Resumes from the job's newest snapshot or checkpoint, if there is one. Then it trains or serves a driver,
// exports the model and leaves the session. `started` and `on_healthy` are those of Checkpointer::Context. Returns the
// job's first failure, Stopped() or Regrouping().
absl::Status Train(JobSpec job, Session& session, absl::Time started = absl::Now(),
                   std::function<void()> on_healthy = nullptr);

}  // namespace sluice

#endif  // SLUICE_TRAINER_TRAIN_H_
