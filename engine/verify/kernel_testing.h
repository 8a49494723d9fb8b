// The suite that every back end of the operations must pass.

#ifndef SLUICE_ENGINE_VERIFY_KERNEL_TESTING_H_
#define SLUICE_ENGINE_VERIFY_KERNEL_TESTING_H_

#include <array>
#include <vector>

#include "gtest/gtest.h"
#include "sluice/engine/verify/kernel_cases.h"

namespace sluice {

inline constexpr std::array kPrecisions = {at::kFloat, at::kBFloat16, at::kHalf};

inline const std::vector<CaseSizes>& AwkwardSizes() {
  static const auto* const kSizes = new std::vector<CaseSizes>{
      // Every size is less than one SIMD vector.
      {1, 1, 3, 1, 1, 1, 2, 2},
      // Odd sizes, so that most rows are not aligned.
      {2, 7, 37, 41, 3, 2, 6, 101},
      // Several warps for a row, and several blocks of queries.
      {1, 70, 264, 24, 2, 3, 24, 300},
      // Rows that are too wide for one block of threads, in the norms and then in the other kernels.
      {1, 5, 4104, 9, 1, 1, 72, 11},
      {1, 3, 8, 2060, 1, 2, 264, 8203},
      // So many rows that their sums take two rounds, and that threads come back for more heads.
      {175, 12, 8, 8, 1, 4, 128, 16}};
  return *kSizes;
}

inline void ExpectCasesMatch(at::Device device, at::ScalarType precision,
                             const std::vector<CaseSizes>& all_sizes = AwkwardSizes()) {
  for (const CaseSizes& sizes : all_sizes) {
    for (const KernelCase& each : KernelCases()) {
      EXPECT_LE(each.ErrorOf({sizes, device, precision, precision}), 1)
          << each.name << " in " << precision << " on " << sizes.batch << " x " << sizes.length << " tokens";
    }
  }
}

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_KERNEL_TESTING_H_
