// Lets one driver, in any process, work a pipeline through proto/driver.proto.

#ifndef SLUICE_DRIVER_SERVE_H_
#define SLUICE_DRIVER_SERVE_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "sluice/engine/pipeline.h"
#include "sluice/rpc/hosted_service.h"

namespace sluice {

// For SessionOptions::service. Calls that come before ServeDriver() wait for it.
std::shared_ptr<HostedService> NewDriverService();

// All of the functions may be unset.
struct ServeOptions {
  // On rank 0, before a microbatch is run. What it refuses leaves the job running, whereas an exception in a layer ends
  // it.
  MicrobatchCheck check;
  // On rank 0, after a ForwardBackward(), with the microbatches of all replicas.
  std::function<void(const Batch& batch)> on_batch;
  // On all ranks, after a step, with the time that its calls took. A failure ends the job.
  std::function<absl::Status(const StepResult& result, absl::Duration spent)> on_step;
  // On all ranks, for Finish. A failure on any of them goes to the driver, and leaves the job running.
  std::function<absl::Status()> on_finish;
};

// Collective. Returns when the driver calls Finish, or with the job's first failure. The caller then leaves the
// session.
absl::Status ServeDriver(Pipeline& pipeline, const ServeOptions& options = {});

}  // namespace sluice

#endif  // SLUICE_DRIVER_SERVE_H_
