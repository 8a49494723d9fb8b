// job.json, through which rank 0 tells the others the job's token and its own address.
#ifndef SLUICE_RPC_LAUNCH_JOB_FILE_H_
#define SLUICE_RPC_LAUNCH_JOB_FILE_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

inline constexpr char kTokenVariable[] = "SLUICE_TOKEN";

// 256 random bits in hexadecimal.
std::string NewToken();

// Bad input unless gRPC can carry it.
absl::Status CheckTokenText(const std::string& token);

struct JobFile {
  static std::filesystem::path PathIn(const std::filesystem::path& folder) { return folder / "job.json"; }
  static absl::StatusOr<JobFile> Read(const std::filesystem::path& folder);

  // Atomically, and readable by its owner alone.
  absl::Status Write(const std::filesystem::path& folder) const;

  std::string address;
  std::string token;
  // Rank 0's, for commands and drivers that its owner runs.
  TlsFiles tls;
};

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_JOB_FILE_H_
