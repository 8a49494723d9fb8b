// Usage: device_test [GTEST OPTION...]
//        device_test --gradients|--profile CONFIG [OVERRIDE...]
//
// Runs the engine's cases on SLUICE_TEST_DEVICE, or one rank of a job. They share a program because each program in the
// bundle carries its own copy of the engine and the kernels.
#include <string_view>

#include "gtest/gtest.h"
#include "sluice/tests/gpu_check/kernel_profile.h"
#include "sluice/tests/programs/job_worker.h"

int main(int argc, char** argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  if (mode == "--gradients") return sluice::RunJobWorker({argv + 2, argv + argc}, sluice::WriteGradients);
  if (mode == "--profile") return sluice::RunJobWorker({argv + 2, argv + argc}, sluice::ProfileKernels);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
