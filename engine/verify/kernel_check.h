// Tries the GPU kernels on the real device before training, since CI can only emulate them.

#ifndef SLUICE_ENGINE_VERIFY_KERNEL_CHECK_H_
#define SLUICE_ENGINE_VERIFY_KERNEL_CHECK_H_

#include "absl/status/status.h"
#include "c10/core/Device.h"
#include "c10/core/ScalarType.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective, and does nothing on the CPU. Each rank compares every kernel with its reference, on small operands and
// once in a process for each precision. If any rank finds a mismatch, all ranks use the references from then on, and
// rank 0 says so on standard error.
absl::Status CheckKernelsAtStartUp(Session& session, at::Device device, at::ScalarType precision);

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_KERNEL_CHECK_H_
