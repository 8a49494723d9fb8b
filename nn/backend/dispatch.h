// Chooses an operation's back end from its operands, and runs kernels on tensors.
//
// Each operation in nn/ops has a reference in plain LibTorch, which takes any device and dtype, and kernels for the CPU
// and CUDA, which take fp32, bf16 and fp16.

#ifndef SLUICE_NN_BACKEND_DISPATCH_H_
#define SLUICE_NN_BACKEND_DISPATCH_H_

#include <string>

#include "ATen/core/LegacyTypeDispatch.h"
#include "ATen/core/Tensor.h"
#include "sluice/nn/kernels/kernels.h"

namespace sluice {

// Returns the kernels for the tensor's device, or null if the reference implementation must be used: for another device
// or dtype, for an empty tensor, under a ReferenceScope, or on a GPU after DisableGpuKernels().
const kernels::Kernels* KernelsFor(const at::Tensor& tensor);

// Makes every later GPU operation of this process use its reference implementation.
void DisableGpuKernels();

// Makes another device type count as CUDA. That device type has to implement CUDA's driver and runtime calls.
void TreatAsCuda(at::DeviceType type);
bool IsCudaType(at::DeviceType type);
// Whether the device has CUDA kernels in this build, and they have not been disabled.
bool HasCudaKernels(at::Device device);

struct GpuModel {
  // The device name, such as "NVIDIA H100 80GB HBM3".
  std::string name;
  // The major version of the GPU's compute capability.
  int generation = 0;
};

// Returns an empty GpuModel for a device that is not a CUDA GPU.
GpuModel GpuModelOf(at::Device device);

bool HasKernelDtype(const at::Tensor& tensor);
kernels::DType KernelDtype(const at::Tensor& tensor);

// The tensor's memory, or null if it is undefined.
inline void* Address(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }
template <typename T>
T* Address(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// Calls `body` with the queue of the device's current stream.
void WithQueue(at::Device device, absl::FunctionRef<void(const kernels::Queue&)> body);

// Runs a kernel on the device of `operand`, for which KernelsFor() has returned `backend`.
template <typename Args>
void RunKernel(const kernels::Kernels& backend, const at::Tensor& operand, const Args& args) {
  WithQueue(operand.device(), [&](const kernels::Queue& queue) { backend.Run(args, queue); });
}

// A scope guard that skips autograd's tracking of views and in-place updates. A hand-written backward function does not
// need that tracking, and on small tensors it costs more than the arithmetic.
using Untracked = at::AutoDispatchBelowADInplaceOrView;

// Returns a 1-D tensor of zeros in pinned host memory. LibTorch's own allocator would round the size up to a power of
// two. The caller must wait for any copies before it frees the tensor.
at::Tensor PinnedZeros(int64_t size, at::ScalarType dtype);

// Copies a CPU tensor to a device on its current stream, without making the host wait.
at::Tensor Upload(const at::Tensor& tensor, at::Device device);

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_DISPATCH_H_
