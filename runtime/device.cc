#include "sluice/runtime/device.h"

#include <cstdlib>

#include "ATen/Context.h"
#include "c10/core/CachingDeviceAllocator.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"

namespace sluice {

bool BuiltWithCuda() {
#ifdef SLUICE_WITH_CUDA
  return true;
#else
  return false;
#endif
}

absl::StatusOr<c10::DeviceType> ChooseDeviceType(std::string_view setting) {
  if (setting == "cpu" || (setting == "auto" && !HostHasGpu())) return c10::kCPU;
  if (!BuiltWithCuda()) {
    return BadInput("is ", setting, setting == "auto" ? " and this host has a GPU" : "",
                    ", but this build of Sluice has no CUDA; build with --config=cuda, or set train.device=cpu");
  }
  if (DeviceCount(c10::kCUDA) == 0) {
    return BadInput("is ", setting,
                    ", but CUDA finds no usable GPU; check nvidia-smi, the driver's version and "
                    "CUDA_VISIBLE_DEVICES, or set train.device=cpu");
  }
  return c10::kCUDA;
}

int DeviceCount(c10::DeviceType type) {
  if (type == c10::kCPU) return 1;
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::getDeviceGuardImpl(type)->deviceCount() : 0;
}

c10::Device DeviceOfRank(c10::DeviceType type, int local_rank) {
  if (type == c10::kCPU) return c10::kCPU;
  return {type, static_cast<c10::DeviceIndex>(local_rank % DeviceCount(type))};
}

void UseDeterministicKernels(c10::DeviceType type) {
  if (type == c10::kCPU) return;
  // cuBLAS is deterministic only with a fixed workspace.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

int64_t PeakMemoryBytes(c10::Device device) {
  if (device.is_cpu()) return PeakResidentBytes();
  const auto statistics = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return statistics.allocated_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)].peak;
}

}  // namespace sluice
