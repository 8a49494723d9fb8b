// Lets one driver, in any process, work a pipeline through proto/driver.proto.

#ifndef SLUICE_DRIVER_SERVE_H_
#define SLUICE_DRIVER_SERVE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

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
  // The same for Save and Load, which are refused without them. `step` is unset for the newest.
  std::function<absl::Status()> on_save;
  std::function<absl::Status(std::optional<int64_t> step)> on_load;
  // On rank 0, between calls and while it waits for one. Once it gives a reason, `on_stop` is called with that on all
  // ranks, and the serving ends.
  std::function<std::optional<std::string>()> reason_to_stop;
  std::function<void(const std::string& reason)> on_stop;
};

// Collective. Returns when the driver calls Finish or there is a reason to stop, or with the job's first failure. The
// caller then leaves the session.
absl::Status ServeDriver(Pipeline& pipeline, const ServeOptions& options = {});

}  // namespace sluice

#endif  // SLUICE_DRIVER_SERVE_H_
