// Tests the CPU kernels against their references, for each set of vector instructions.
#include "sluice/engine/verify/kernel_testing.h"
#include "sluice/nn/backend/testing.h"

namespace sluice {
namespace {

using CpuKernelsTest = EveryTargetTest;

INSTANTIATE_TEST_SUITE_P(Targets, CpuKernelsTest, EveryTarget());

TEST_P(CpuKernelsTest, MatchTheirReferences) {
  for (const at::ScalarType precision : kPrecisions) ExpectCasesMatch(at::kCPU, precision);
}

}  // namespace
}  // namespace sluice
