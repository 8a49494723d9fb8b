// Where the time of a step goes, by LibTorch's profiler.

#ifndef SLUICE_TESTS_GPU_CHECK_KERNEL_PROFILE_H_
#define SLUICE_TESTS_GPU_CHECK_KERNEL_PROFILE_H_

#include "absl/status/status.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Takes three steps of a job on one rank. It prints how much of the last step the GPU spent in kernels, and then the
// kernels from the costliest down. On the CPU it prints LibTorch's operations instead.
absl::Status ProfileKernels(const JobSpec& job, Session& session);

}  // namespace sluice

#endif  // SLUICE_TESTS_GPU_CHECK_KERNEL_PROFILE_H_
