#ifndef SLUICE_RPC_SESSION_OPTIONS_H_
#define SLUICE_RPC_SESSION_OPTIONS_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "sluice/rpc/hosted_service.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/rpc/timeouts.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

// A place besides job.json where rank 0 can leave its port for the others.
class NoticeBoard {
 public:
  virtual ~NoticeBoard() = default;
  virtual absl::Status Post(const std::string& notice) = 0;
  // Fails at once if there is none yet.
  virtual absl::StatusOr<std::string> Read() = 0;
};

struct SessionOptions {
  Launch launch;
  // An existing folder, where rank 0 keeps job.json while the job runs. May be empty if there is a token and a port.
  std::filesystem::path folder;
  // Empty: SLUICE_TOKEN, or else one that rank 0 makes and the others read from job.json.
  std::string token;
  // The network interface for gRPC, UCX and NCCL. Empty: each one's own choice.
  std::string interface;
  // Names and values on which all ranks must agree, besides Sluice's version.
  std::vector<std::pair<std::string, std::string>> facts;
  Timeouts timeouts;
  // Called, on any thread, if NCCL does not return from an abort. The rank's GPU may then be blocked for good, with the
  // caller's thread behind it, and only the end of the process frees it. The library never ends the process itself.
  std::function<void(const absl::Status& cause)> on_stuck;
  // From NewDriverService(), to let a driver connect. Only rank 0 uses it.
  std::shared_ptr<HostedService> service;
  // For `launch.store`. JoinJob() sets it.
  std::shared_ptr<NoticeBoard> board;
  TlsFiles tls;
};

}  // namespace sluice

#endif  // SLUICE_RPC_SESSION_OPTIONS_H_
