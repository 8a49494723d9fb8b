// `sluice bench comm`: tries a machine's or a cluster's links.

#ifndef SLUICE_CLI_BENCH_H_
#define SLUICE_CLI_BENCH_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/rpc/launch/launcher.h"

namespace sluice {

struct BenchFlags {
  std::optional<int> ranks;
  std::string device = "auto";
  std::vector<std::string> sizes = {"1KiB", "32KiB", "1MiB", "64MiB"};
  // Empty: all.
  std::vector<std::string> operations;
  std::string interface;
  std::string folder;
  bool json = false;
};

// Runs as one rank if it was launched as one, and otherwise starts its ranks on this host. Rank 0 prints.
absl::Status BenchComm(const BenchFlags& flags, const LaunchFlags& launch_flags);

}  // namespace sluice

#endif  // SLUICE_CLI_BENCH_H_
