// The gradient's norm, and AdamW and SGD with clipping, over flat buffers.

#ifndef SLUICE_NN_KERNELS_CUDA_OPTIMIZER_CUH_
#define SLUICE_NN_KERNELS_CUDA_OPTIMIZER_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"
#include "sluice/nn/kernels/master.h"
#include "sluice/nn/kernels/square_bins.h"

namespace sluice::kernels::cuda {

// The type that CUDA's atomics take.
using Counter = unsigned long long;

// A warp takes the norm of each block of values. The atomics are on integers, so their order does not matter. It needs
// kSquareBins counters of shared memory.
SLUICE_KERNEL(sluice_sum_of_squares, SumOfSquares, kElementwiseThreads) {
  static_assert(SumOfSquares::kBlock == kWarp * kPack);
  Counter* bins = SharedMemory<Counter>();
  for (unsigned bin = threadIdx.x; bin < kSquareBins; bin += blockDim.x) bins[bin] = 0;
  __syncthreads();
  const unsigned lane = threadIdx.x % kWarp;
  const int64_t warps = blockDim.x / kWarp;
  for (int64_t block = blockIdx.x * warps + threadIdx.x / kWarp; block < args.blocks; block += gridDim.x * warps) {
    const Floats values = Floats::Load(args.values, block * SumOfSquares::kBlock + lane * kPack, kPack);
    float squares = 0;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) squares += values[i] * values[i];
    const BinnedSquare square = BinSquare(__float_as_uint(sqrtf(WarpReduce<Plus>(squares))));
    if (lane == 0) atomicAdd(bins + square.bin, Counter{square.amount});
  }
  __syncthreads();
  for (unsigned bin = threadIdx.x; bin < kSquareBins; bin += blockDim.x) {
    if (bins[bin] != 0) atomicAdd(reinterpret_cast<Counter*>(args.bins) + bin, bins[bin]);
  }
}

// One pack for each thread.
SLUICE_KERNEL(sluice_update, Update, kElementwiseThreads) {
  const int64_t index = blockIdx.x * ColumnStride() + FirstColumn();
  const int64_t count = args.count - index;
  const bool split = args.remainders != nullptr;
  const auto divisor = static_cast<float>(*args.divisor);
  const Floats gradients = Floats::Load(args.gradients, index, count);
  Floats first = Floats::Load(args.first, index, args.first != nullptr ? count : 0);
  Floats second = Floats::Load(args.second, index, args.second != nullptr ? count : 0);
  Floats values = Floats::Load(args.values, index, split ? 0 : count);
  Pack<BFloat16> rounded = Pack<BFloat16>::Load(args.values, index, split ? count : 0);
  Pack<BFloat16> remainders = Pack<BFloat16>::Load(args.remainders, index, split ? count : 0);
  Floats().Store(args.gradients, index, count);
  if (isnan(divisor)) return;

  SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
    if (split)
      values.SetBits(i,
                     JoinMaster({static_cast<uint16_t>(rounded.bits(i)), static_cast<uint16_t>(remainders.bits(i))}));
    const float gradient = gradients[i] / divisor;
    if (args.second != nullptr) {
      first.Set(i, first[i] + (gradient - first[i]) * args.one_minus_beta1);
      second.Set(i, second[i] * args.beta2 + gradient * gradient * args.one_minus_beta2);
      values.Set(i, values[i] * args.decay - args.lr * first[i] / (sqrtf(second[i]) * args.correction + args.epsilon));
    } else {
      first.Set(i, first[i] * args.momentum + (gradient + values[i] * args.decay));
      values.Set(i, values[i] - args.lr * first[i]);
    }
    const MasterHalves halves = SplitMaster(values.bits(i));
    rounded.SetBits(i, halves.value);
    remainders.SetBits(i, halves.remainder);
  }
  if (args.first != nullptr) first.Store(args.first, index, count);
  if (args.second != nullptr) second.Store(args.second, index, count);
  if (!split) return values.Store(args.values, index, count);
  rounded.Store(args.values, index, count);
  remainders.Store(args.remainders, index, count);
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_OPTIMIZER_CUH_
