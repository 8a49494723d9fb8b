// Joins a job under any launcher.

#ifndef SLUICE_COMM_JOIN_H_
#define SLUICE_COMM_JOIN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Like Session::Join(), but can also rendezvous through torchrun's TCPStore, whose client needs LibTorch.
absl::StatusOr<std::unique_ptr<Session>> JoinJob(SessionOptions options);

// Joins as the rank that the launcher assigned, or as a job of one rank if there is no launcher. job.json is written to
// the working directory, so only one job at a time can run there.
absl::StatusOr<std::unique_ptr<Session>> JoinJob();

}  // namespace sluice

#endif  // SLUICE_COMM_JOIN_H_
