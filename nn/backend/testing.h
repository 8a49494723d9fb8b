// Runs a test on each set of vector instructions that the kernels are built for and this processor has.

#ifndef SLUICE_NN_BACKEND_TESTING_H_
#define SLUICE_NN_BACKEND_TESTING_H_

#include <cstdint>

#include "ATen/Parallel.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace sluice {

// A fixture that selects one Highway target. It uses two threads, so that splitting the work is tested too.
class EveryTargetTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    at::set_num_threads(2);
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

inline auto EveryTarget() { return testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_TESTING_H_
