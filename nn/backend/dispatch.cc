#include "sluice/nn/backend/dispatch.h"

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "c10/core/DeviceGuard.h"
#include "sluice/nn/backend/parallel_for.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/kernels/cpu/cpu_kernels.h"
#include "sluice/runtime/streams.h"

#ifdef SLUICE_WITH_CUDA
#include "sluice/nn/kernels/cuda/cuda_kernels.h"
#include "sluice/nn/kernels/cuda/driver.h"
#endif

namespace sluice {
namespace {

constinit std::atomic<bool> gpu_kernels_disabled = false;
constinit std::atomic<at::DeviceType> other_cuda_type = at::kCUDA;

#ifdef SLUICE_WITH_CUDA
const kernels::Kernels* GpuKernels() { return &kernels::CudaKernels(); }
GpuModel QueryModel(int index) {
  const kernels::cuda::DeviceProperties& properties = kernels::cuda::PropertiesOf(index);
  return {properties.name, properties.generation};
}
using kernels::cuda::Pin;
using kernels::cuda::Unpin;
#else
const kernels::Kernels* GpuKernels() { return nullptr; }
void Pin(void* /*memory*/, size_t /*bytes*/) {}
void Unpin(void* /*memory*/) {}
GpuModel QueryModel(int /*index*/) { return {}; }
#endif

}  // namespace

const kernels::Kernels* KernelsFor(const at::Tensor& tensor) {
  static const auto* const kCpu = new kernels::CpuKernels(ParallelFor);
  if (ReferenceScope::active() || !HasKernelDtype(tensor) || tensor.numel() == 0) return nullptr;
  return tensor.is_cpu() ? kCpu : HasCudaKernels(tensor.device()) ? GpuKernels() : nullptr;
}

void DisableGpuKernels() { gpu_kernels_disabled = true; }

void TreatAsCuda(at::DeviceType type) { other_cuda_type = type; }

bool IsCudaType(at::DeviceType type) { return type == at::kCUDA || type == other_cuda_type; }

bool HasCudaKernels(at::Device device) {
  return IsCudaType(device.type()) && GpuKernels() != nullptr && !gpu_kernels_disabled;
}

GpuModel GpuModelOf(at::Device device) { return IsCudaType(device.type()) ? QueryModel(device.index()) : GpuModel(); }

bool HasKernelDtype(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf) && !tensor.is_neg();
}

kernels::DType KernelDtype(const at::Tensor& tensor) {
  using enum kernels::DType;
  return tensor.scalar_type() == at::kFloat ? kFloat : tensor.scalar_type() == at::kHalf ? kHalf : kBFloat16;
}

void WithQueue(at::Device device, absl::FunctionRef<void(const kernels::Queue&)> body) {
  // Scratch memory can be freed on return, because the caching allocator reuses it only for later work on this stream.
  std::vector<at::Tensor> scratch;
  const auto allocate = [&](int64_t count) {
    return scratch.emplace_back(at::empty({count}, at::device(device).dtype(at::kFloat))).data_ptr<float>();
  };
  if (device.is_cpu()) return body({nullptr, allocate});
  const c10::DeviceGuard on_device(device);
  body({CurrentStream(device).native_handle(), allocate});
}

at::Tensor PinnedZeros(int64_t size, at::ScalarType dtype) {
  constexpr size_t kPage = 4096;
  const size_t bytes = (size * c10::elementSize(dtype) / kPage + 1) * kPage;
  const std::shared_ptr<void> memory(std::aligned_alloc(kPage, bytes), std::free);
  if (memory == nullptr) throw std::bad_alloc();
  Pin(memory.get(), bytes);
  return at::from_blob(memory.get(), {size}, [memory](void* data) { Unpin(data); }, at::dtype(dtype)).zero_();
}

at::Tensor Upload(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu()) return tensor;
  // Always a copy, so that the caller may change its own tensor at once.
  const at::Tensor pinned = tensor.new_empty(tensor.sizes(), tensor.options().pinned_memory(true)).copy_(tensor);
  return pinned.to(device, tensor.scalar_type(), /*non_blocking=*/true);
}

}  // namespace sluice
