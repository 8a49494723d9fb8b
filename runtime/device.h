// Chooses the device that a rank computes on.
#ifndef SLUICE_RUNTIME_DEVICE_H_
#define SLUICE_RUNTIME_DEVICE_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"

namespace sluice {

bool BuiltWithCuda();

// From auto, cpu or cuda. An error's message reads on from the setting's name. A build without CUDA that sees a GPU
// refuses auto, rather than train slowly without saying so.
absl::StatusOr<c10::DeviceType> ChooseDeviceType(std::string_view setting);

// How many this process can see. The CPU counts as one.
int DeviceCount(c10::DeviceType type);

// The local rank modulo the device count.
c10::Device DeviceOfRank(c10::DeviceType type, int local_rank);

// Makes a GPU's results repeatable, at some cost in speed, for the whole process. Call it before the first operation.
// The CPU's always are.
void UseDeterministicKernels(c10::DeviceType type);

// The most that this process has held: resident memory on the CPU, tensors on a GPU.
int64_t PeakMemoryBytes(c10::Device device);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_DEVICE_H_
