// The server side of proto/driver.proto, which lets one driver, in any process, control a Pipeline.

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

// Creates the service to set as SessionOptions::service. Calls that arrive before ServeDriver() starts wait for it.
std::shared_ptr<HostedService> NewDriverService();

// Callbacks for ServeDriver(). Any of them may be unset.
struct ServeOptions {
  // Called on rank 0 to validate data before it is run. An error refuses the call and leaves the job running, whereas
  // an exception in a layer ends the job.
  MicrobatchCheck check;
  // Called on rank 0 after a ForwardBackward(), with the microbatches of all data-parallel replicas.
  std::function<void(const Batch& batch)> on_batch;
  // Called on all ranks after a step, with the time spent in its ForwardBackward and Step calls. An error ends the job.
  std::function<absl::Status(const StepResult& result, absl::Duration spent)> on_step;
  // Called on all ranks for Finish. An error on any rank goes to the driver, and leaves the job running.
  std::function<absl::Status()> on_finish;
  // Called on all ranks for Save and Load, which are refused if the callback is unset. An error on any rank goes to the
  // driver, and leaves the job running. An unset `step` means the newest checkpoint.
  std::function<absl::Status()> on_save;
  std::function<absl::Status(std::optional<int64_t> step)> on_load;
  // `reason_to_stop` is polled on rank 0 between calls and while waiting for one. Once it returns a reason, `on_stop`
  // is called with that reason on all ranks, and ServeDriver() returns.
  std::function<std::optional<std::string>()> reason_to_stop;
  std::function<void(const std::string& reason)> on_stop;
};

// Collective. Runs the driver's calls until the driver calls Finish or `reason_to_stop` gives a reason. Returns the
// job's first failure if there is one. The caller then leaves the session.
absl::Status ServeDriver(Pipeline& pipeline, const ServeOptions& options = {});

}  // namespace sluice

#endif  // SLUICE_DRIVER_SERVE_H_
