// `sluice bench kernels`: checks and times each kernel against its reference on this device.

#ifndef SLUICE_CLI_BENCH_KERNELS_H_
#define SLUICE_CLI_BENCH_KERNELS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace sluice {

struct KernelBenchFlags {
  std::string device = "auto";
  std::string precision = "auto";
  // The tokens in a microbatch. The default is 4,096 on a GPU and 256 on the CPU.
  std::optional<int64_t> tokens;
  bool json = false;
};

// Prints a row for each kernel case, and returns an error if any kernel does not match its reference.
absl::Status BenchKernels(const KernelBenchFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_BENCH_KERNELS_H_
