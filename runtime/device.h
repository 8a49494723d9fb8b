// Chooses the device that a rank computes on.
#ifndef SLUICE_RUNTIME_DEVICE_H_
#define SLUICE_RUNTIME_DEVICE_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"

namespace sluice {

bool BuiltWithCuda();

// Resolves a device setting of "auto", "cpu" or "cuda". Returns kInvalidArgument if CUDA is needed but unusable, with a
// message for the caller to prefix with the setting's name. A build without CUDA refuses "auto" on a host with a GPU,
// rather than train slowly without saying so.
absl::StatusOr<c10::DeviceType> ChooseDeviceType(std::string_view setting);

// Returns how many devices of `type` this process can see. The CPU counts as one.
int DeviceCount(c10::DeviceType type);

// Returns the device that a rank uses. A GPU's index is the local rank modulo the device count.
c10::Device DeviceOfRank(c10::DeviceType type, int local_rank);

// Makes GPU kernels deterministic for the whole process, at some cost in speed. Call it before the first operation. It
// does nothing for the CPU, whose kernels are always deterministic.
void UseDeterministicKernels(c10::DeviceType type);

// Returns this process's peak memory use: resident memory on the CPU, and memory allocated to tensors on a GPU.
int64_t PeakMemoryBytes(c10::Device device);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_DEVICE_H_
