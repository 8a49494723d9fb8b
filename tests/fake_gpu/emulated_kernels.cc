// The product's CUDA kernels, compiled for the emulator. Above them are the CUDA built-ins that they use.
#include <bit>
#include <cmath>
#include <cstdint>

// Ahead of the macros below, whose names they mention.
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "sluice/tests/fake_gpu/emulator.h"
#include "sluice/tests/fake_gpu/pointers.h"

// NOLINTBEGIN: CUDA's names.
static const sluice::fake_gpu::Index& threadIdx = sluice::fake_gpu::running_thread.thread;
static const sluice::fake_gpu::Index& blockIdx = sluice::fake_gpu::running_thread.block;
static const sluice::fake_gpu::Index& blockDim = sluice::fake_gpu::running_thread.block_size;
static const sluice::fake_gpu::Index& gridDim = sluice::fake_gpu::running_thread.grid_size;

#define SLUICE_QUOTE(text) #text
#define SLUICE_PLACE(line) __FILE__ ":" SLUICE_QUOTE(line)
#define __syncthreads() sluice::fake_gpu::Barrier(SLUICE_PLACE(__LINE__))
#define __shfl_xor_sync(lanes, value, bits) sluice::fake_gpu::ShuffleXor(value, bits)
#define __uint_as_float std::bit_cast<float, uint32_t>
#define __float_as_uint std::bit_cast<uint32_t, float>
#define __expf std::exp
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / std::sqrt(x))
#define __stcs(address, value) static_cast<void>(*(address) = (value))
#define atomicAdd(address, term) (*(address) += (term))
using std::isnan;

template <typename T>
static T* SharedMemory() {
  return static_cast<T*>(sluice::fake_gpu::running_thread.shared_memory);
}

#define SLUICE_DEVICE inline
#define SLUICE_UNROLL
#define SLUICE_KERNEL(name, Args, max_threads)                                                                        \
  static void name(const Args& args);                                                                                 \
  [[maybe_unused]] static const bool name##_registered = sluice::fake_gpu::RegisterKernel(                            \
      #name,                                                                                                          \
      {[](const void* args) { name(*static_cast<const Args*>(args)); },                                               \
       [](const void* args) { return sluice::fake_gpu::PointersIn(*static_cast<const Args*>(args)); }, max_threads}); \
  static void name(const Args& args)

#include "sluice/nn/kernels/cuda/all_kernels.cu"
// NOLINTEND
