// Runs a trainer under the control of a driver, which sends the batches over gRPC.

#ifndef SLUICE_TRAINER_SERVE_LOOP_H_
#define SLUICE_TRAINER_SERVE_LOOP_H_

#include "sluice/trainer/trainer.h"

namespace sluice {

// Collective. Returns when the driver finishes the job, or when the job is asked to stop.
StopReason Serve(const Trainer& trainer);

}  // namespace sluice

#endif  // SLUICE_TRAINER_SERVE_LOOP_H_
