// Sums over rows, for the gradients of biases and of the weights of norms.

#ifndef SLUICE_NN_KERNELS_CUDA_COLUMN_SUMS_CUH_
#define SLUICE_NN_KERNELS_CUDA_COLUMN_SUMS_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

// The grid is (tiles of kWarp columns, groups of rows), with a column for each lane. With one group it adds to `sums`.
// With more it sets a row of `sums` for each. It needs a float of shared memory for each thread.
SLUICE_KERNEL(sluice_column_sums, ColumnSums, kColumnSumsThreads) {
  constexpr int kInFlight = 8;
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned warps = blockDim.x / kWarp;
  const int64_t column = static_cast<int64_t>(blockIdx.x) * kWarp + lane;
  const int64_t stride = static_cast<int64_t>(gridDim.y) * warps;
  float sum = 0;
  WithType(args.dtype, [&]<typename T>(T) {
    const auto* matrix = static_cast<const typename T::Bits*>(args.matrix);
    for (int64_t row = blockIdx.y * warps + threadIdx.x / kWarp; row < args.rows && column < args.columns;
         row += kInFlight * stride) {
      uint32_t terms[kInFlight];
      SLUICE_UNROLL for (int i = 0; i < kInFlight; ++i) terms[i] =
          row + i * stride < args.rows ? matrix[(row + i * stride) * args.columns + column] : 0;
      SLUICE_UNROLL for (int i = 0; i < kInFlight; ++i) sum += T::Decode(terms[i]);
    }
  });
  float* by_thread = SharedMemory<float>();
  by_thread[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || column >= args.columns) return;
  for (unsigned warp = 1; warp < warps; ++warp) sum += by_thread[warp * kWarp + lane];
  float& result = args.sums[blockIdx.y * args.columns + column];
  result = gridDim.y == 1 ? result + sum : sum;
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_COLUMN_SUMS_CUH_
