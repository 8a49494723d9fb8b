// The options for Session::Join().
#ifndef SLUICE_RPC_SESSION_OPTIONS_H_
#define SLUICE_RPC_SESSION_OPTIONS_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "sluice/rpc/generation.h"
#include "sluice/rpc/hosted_service.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/rpc/timeouts.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

// A place besides job.json, such as torchrun's store, where rank 0 publishes its address for the other ranks.
class NoticeBoard {
 public:
  virtual ~NoticeBoard() = default;
  virtual absl::Status Post(const std::string& notice) = 0;
  // Returns the posted notice. Fails immediately if nothing has been posted yet.
  virtual absl::StatusOr<std::string> Read() = 0;
};

struct SessionOptions {
  Launch launch;
  // An existing folder, where rank 0 keeps job.json while the job runs. May be empty if there is a token and a port.
  std::filesystem::path folder;
  // The secret that authenticates the job's RPCs. If empty, SLUICE_TOKEN is used, or else rank 0 generates a token that
  // the other ranks read from job.json.
  std::string token;
  // The network interface for gRPC, UCX and NCCL. If empty, each library chooses its own.
  std::string interface;
  // Names and values on which all ranks must agree, besides Sluice's version.
  std::vector<std::pair<std::string, std::string>> facts;
  Timeouts timeouts;
  // Called, on any thread, if NCCL does not return from an abort. The rank's GPU may then be blocked for good, with the
  // caller's thread behind it, and only the end of the process frees it. The library never ends the process itself.
  std::function<void(const absl::Status& cause)> on_stuck;
  // Set this to NewDriverService() to let a driver connect. Only rank 0 uses it.
  std::shared_ptr<HostedService> service;
  // Gives access to the store that `launch.store` describes. JoinJob() sets it.
  std::shared_ptr<NoticeBoard> board;
  TlsFiles tls;
  // The job's restarts so far, which `sluice status` shows.
  Generation generation;
  // Returns whether other workers have begun a later generation, which ends this one. It is called on any thread.
  std::function<bool()> superseded;
  // Returns whether the job would be restarted if it lost a rank now, so that a driver should wait for it.
  std::function<bool()> restarts;
};

}  // namespace sluice

#endif  // SLUICE_RPC_SESSION_OPTIONS_H_
