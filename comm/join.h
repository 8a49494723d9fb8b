// Joins a job under any launcher.

#ifndef SLUICE_COMM_JOIN_H_
#define SLUICE_COMM_JOIN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Session::Join(), with a client for torchrun's store, which takes LibTorch.
absl::StatusOr<std::unique_ptr<Session>> JoinJob(SessionOptions options);

// As the rank that the launcher says, or alone if there is none. job.json goes in the working directory, which
// therefore takes one job at a time.
absl::StatusOr<std::unique_ptr<Session>> JoinJob();

}  // namespace sluice

#endif  // SLUICE_COMM_JOIN_H_
