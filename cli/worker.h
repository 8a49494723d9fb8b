// `sluice worker`: runs one rank of a job.

#ifndef SLUICE_CLI_WORKER_H_
#define SLUICE_CLI_WORKER_H_

#include <filesystem>
#include <functional>

#include "absl/status/status.h"
#include "sluice/config/config.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Joins the job as one rank, with job.json in `folder`, which rank 0 creates, and runs `body`. If the job fails while
// this rank is deep in a long computation, it reports the failure and ends the process instead of returning.
absl::Status AsRank(const JobSpec& job, const Launch& launch, const std::filesystem::path& folder,
                    const std::function<absl::Status(Session&)>& body);

// Runs one rank of a job, which trains or, with `serve`, serves a driver. Returns the job's first failure, or
// Stopped(). To recover from a failure, it starts this program again in place of the process. `prepare` may change the
// job once the rank has joined it.
absl::Status RunWorker(LoadedConfig config, const LaunchFlags& flags, bool serve,
                       const std::function<absl::Status(JobSpec&, Session&)>& prepare = nullptr);

}  // namespace sluice

#endif  // SLUICE_CLI_WORKER_H_
