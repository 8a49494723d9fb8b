// `sluice bench comm`: times and checks transfers and collectives on a machine or a cluster.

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
  // The operations to time. If empty, all are timed.
  std::vector<std::string> operations;
  std::string interface;
  std::string folder;
  bool json = false;
  bool pairs = false;
};

// Runs as one rank if a launcher started this process, and otherwise starts all ranks on this host. Rank 0 prints the
// results.
absl::Status BenchComm(const BenchFlags& flags, const LaunchFlags& launch_flags);

}  // namespace sluice

#endif  // SLUICE_CLI_BENCH_H_
