#ifndef SLUICE_CLI_WORKER_H_
#define SLUICE_CLI_WORKER_H_

#include "absl/status/status.h"
#include "sluice/base/config.h"
#include "sluice/rpc/launcher.h"

namespace sluice {

// `sluice worker`: one rank of a job. If the job fails while this rank is deep in a long computation, it reports the
// failure and ends the process instead of returning.
absl::Status RunWorker(LoadedConfig config, const LaunchFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_WORKER_H_
