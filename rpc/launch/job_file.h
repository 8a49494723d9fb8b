// Reads and writes job.json, through which rank 0 tells the other ranks the job's token and the coordinator's address.
#ifndef SLUICE_RPC_LAUNCH_JOB_FILE_H_
#define SLUICE_RPC_LAUNCH_JOB_FILE_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

inline constexpr char kTokenVariable[] = "SLUICE_TOKEN";

// Returns a new token: 256 random bits in hexadecimal.
std::string NewToken();

// Returns kInvalidArgument unless `token` is printable ASCII without spaces, so that gRPC metadata can carry it.
absl::Status CheckTokenText(const std::string& token);

struct JobFile {
  static std::filesystem::path PathIn(const std::filesystem::path& folder) { return folder / "job.json"; }
  static absl::StatusOr<JobFile> Read(const std::filesystem::path& folder);

  // Writes job.json atomically, readable only by its owner.
  absl::Status Write(const std::filesystem::path& folder) const;

  std::string address;
  std::string token;
  // The paths of rank 0's TLS files, for commands and drivers that the job's owner runs.
  TlsFiles tls;
};

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_JOB_FILE_H_
