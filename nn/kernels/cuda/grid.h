// The shapes of the CUDA kernels' grids, on which the device code and the code that launches it must agree.

#ifndef SLUICE_NN_KERNELS_CUDA_GRID_H_
#define SLUICE_NN_KERNELS_CUDA_GRID_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cuda {

inline constexpr int kWarp = 32;
// The consecutive elements that a thread handles at a time, which in bf16 are one 16-byte access.
inline constexpr int kPack = 8;

// The most threads in a block, for each kernel.
inline constexpr int kNormThreads = 512;
inline constexpr int kRopeThreads = 256;
inline constexpr int kCrossEntropyThreads = 1024;
inline constexpr int kColumnSumsThreads = 1024;
inline constexpr int kPagedAttentionThreads = 128;
inline constexpr int kSortThreads = 512;
inline constexpr int kElementwiseThreads = 256;

// The lanes that share a head in RoPE: a power of two, each with a pack from both halves of the head.
SLUICE_HOST_DEVICE int LanesPerHead(int64_t head_dim) {
  int lanes = 1;
  while (2 * kPack * lanes < head_dim) lanes *= 2;
  return lanes;
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_GRID_H_
