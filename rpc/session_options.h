#ifndef SLUICE_RPC_SESSION_OPTIONS_H_
#define SLUICE_RPC_SESSION_OPTIONS_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "sluice/rpc/launcher.h"
#include "sluice/rpc/timeouts.h"

namespace sluice {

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
};

}  // namespace sluice

#endif  // SLUICE_RPC_SESSION_OPTIONS_H_
