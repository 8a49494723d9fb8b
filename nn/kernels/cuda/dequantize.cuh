// Expands NF4 codes. The grid is (rows, tiles of columns), with one pack for each thread.

#ifndef SLUICE_NN_KERNELS_CUDA_DEQUANTIZE_CUH_
#define SLUICE_NN_KERNELS_CUDA_DEQUANTIZE_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"
#include "sluice/nn/kernels/nf4.h"

namespace sluice::kernels::cuda {

SLUICE_KERNEL(sluice_dequantize, Dequantize, kElementwiseThreads) {
  // The threads look up different levels at once, which shared memory serves without conflicts.
  float* const levels = SharedMemory<float>();
  if (threadIdx.x < kNf4Levels) levels[threadIdx.x] = Nf4Level(static_cast<int>(threadIdx.x));
  __syncthreads();
  const int64_t column = OwnColumn();
  if (column >= args.width) return;
  const int64_t first = blockIdx.x * args.stride + column;
  static_assert(kPack == 8, "a pack's codes are one word");
  const uint32_t codes = *reinterpret_cast<const uint32_t*>(args.codes + first / 2);
  const float absmax = args.absmax[first / kNf4Block];
  WithType(args.dtype, [&]<typename T>(T) {
    Pack<T> result;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) result.Set(i, levels[codes >> 4 * (i ^ 1) & 15] * absmax);
    result.Store(args.result, blockIdx.x * args.width + column, kPack);
  });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_DEQUANTIZE_CUH_
