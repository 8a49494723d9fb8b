// A mixture of experts: routing, sorting the tokens by expert, and moving their rows. None uses atomics.

#ifndef SLUICE_NN_KERNELS_CUDA_EXPERTS_CUH_
#define SLUICE_NN_KERNELS_CUDA_EXPERTS_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"
#include "sluice/nn/kernels/route.h"

namespace sluice::kernels::cuda {

struct WarpLanes {
  static constexpr int64_t kCount = kWarp;
  static SLUICE_DEVICE int64_t Index() { return threadIdx.x; }
  static SLUICE_DEVICE float Sum(float value) { return WarpReduce<Plus>(value); }
  static SLUICE_DEVICE float Max(float value) { return WarpReduce<Maximum>(value); }
};

// Both routing kernels have a block of one warp for each token.
SLUICE_KERNEL(sluice_route, Route, kWarp) { RouteToken<WarpLanes>(args, blockIdx.x); }

SLUICE_KERNEL(sluice_route_backward, RouteBackward, kWarp) { RouteTokenBackward<WarpLanes>(args, blockIdx.x); }

// A block for each expert, whose threads each take a run of the choices. It needs two integers of shared memory for
// each thread.
SLUICE_KERNEL(sluice_sort_by_expert, SortByExpert, kSortThreads) {
  const auto expert = static_cast<int32_t>(blockIdx.x);
  const int64_t run = ((args.choices - 1) / ColumnStride() + 1) * kPack;
  const int64_t end = (threadIdx.x + 1) * run < args.choices ? (threadIdx.x + 1) * run : args.choices;
  // The runs lie far apart, so reading a pack at a time saves most of the memory transactions.
  const auto for_each_choice = [&](const auto& body) {
    for (int64_t first = threadIdx.x * run; first < end; first += kPack) {
      const Floats chosen = Floats::Load(args.chosen, first, end - first);
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        if (i < end - first) body(static_cast<int32_t>(first) + i, static_cast<int32_t>(chosen.bits(i)));
      }
    }
  };
  int32_t earlier = 0;
  int32_t own = 0;
  for_each_choice([&](int32_t choice, int32_t chosen) {
    earlier += chosen >= 0 && chosen < expert ? 1 : 0;
    own += chosen == expert ? 1 : 0;
    if (chosen < 0 && expert == 0) args.rows[choice] = -1;
  });
  auto* const by_thread = SharedMemory<int32_t>();
  by_thread[2 * threadIdx.x] = earlier;
  by_thread[2 * threadIdx.x + 1] = own;
  __syncthreads();
  int32_t row = 0;
  int32_t count = 0;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    row += by_thread[2 * thread] + (thread < threadIdx.x ? by_thread[2 * thread + 1] : 0);
    count += by_thread[2 * thread + 1];
  }
  if (threadIdx.x == 0) args.counts[expert] = count;
  if (own == 0) return;
  for_each_choice([&](int32_t choice, int32_t chosen) {
    if (chosen != expert) return;
    args.rows[choice] = row;
    args.row_choices[row] = choice;
    args.row_tokens[row++] = choice / static_cast<int32_t>(args.top_k);
  });
}

// A thread for each pack of the result. Narrow rows share a block, since starting a block costs more than moving one.
SLUICE_KERNEL(sluice_sum_rows, SumRows, kElementwiseThreads) {
  const int64_t packs = (args.width + kPack - 1) / kPack;
  const int64_t own = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t row = own / packs;
  if (row >= args.rows) return;
  const int64_t column = (own - row * packs) * kPack;
  const int64_t count = args.width - column;
  WithType(args.dtype, [&]<typename T>(T) {
    Floats sum;
    for (int64_t term = 0; term < args.terms; ++term) {
      const int64_t index = args.indices[row * args.terms + term];
      const Pack<T> source = Pack<T>::Load(args.source, index * args.width + column, index < 0 ? 0 : count);
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) sum.Set(i, sum[i] + source[i]);
    }
    Pack<T> result;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) result.Set(i, sum[i]);
    result.Store(args.result, row * args.width + column, count);
  });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_EXPERTS_CUH_
