// Attention of one new token of each sequence to a paged key-value cache. The grid is (sequences, query heads).

#ifndef SLUICE_NN_KERNELS_CUDA_PAGED_ATTENTION_CUH_
#define SLUICE_NN_KERNELS_CUDA_PAGED_ATTENTION_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

// The lanes that hold a head between them form a team. The teams take the keys in turns, each with an online softmax of
// its own, and their results are merged at the end. It needs kWarp + kPack * blockDim.x floats of shared memory.
template <typename T>
SLUICE_DEVICE void AttendToPages(const PagedAttention& args) {
  const int lanes = LanesPerHead(2 * args.head_dim);
  const int teams = static_cast<int>(blockDim.x) / lanes;
  const int team = static_cast<int>(threadIdx.x) / lanes;
  const int column = static_cast<int>(threadIdx.x) % lanes * kPack;
  const int64_t count = args.head_dim - column;
  const int64_t width = args.kv_heads * args.head_dim;
  const int64_t start = blockIdx.y / args.group_size * args.head_dim + column;
  const PagedAttention::Sequence sequence = args.sequences[blockIdx.x];
  const Pack<T> query =
      Pack<T>::Load(args.queries, blockIdx.x * args.query_stride + blockIdx.y * args.head_dim + column, count);

  float largest = -3e38F;
  float total = 0;
  float sums[kPack] = {};
  for (int32_t first = sequence.FirstSeen(args.window); first < sequence.length; first += teams) {
    const bool has_key = first + team < sequence.length;
    const int64_t place = has_key ? sequence.Slot(args.pages, first + team) * 2 * width + start : 0;
    const Pack<T> key = Pack<T>::Load(args.cache, place, has_key ? count : 0);
    const Pack<T> value = Pack<T>::Load(args.cache, place + width, has_key ? count : 0);
    float score = 0;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) score += query[i] * key[i];
    score = args.scale * WarpReduce<Plus>(score, 1, lanes);
    if (!has_key) continue;
    if (args.soft_cap != 0) score = args.soft_cap * tanhf(__fdividef(score, args.soft_cap));
    const float next = fmaxf(largest, score);
    const float kept = __expf(largest - next);
    const float weight = __expf(score - next);
    largest = next;
    total = total * kept + weight;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) sums[i] = sums[i] * kept + weight * value[i];
  }

  float share = __expf(largest - BlockReduce<Maximum>(largest));
  share = __fdividef(share, BlockReduce<Plus>(column == 0 ? total * share : 0));
  float* const by_thread = SharedMemory<float>() + kWarp;
  SLUICE_UNROLL for (int i = 0; i < kPack; ++i) by_thread[i * blockDim.x + threadIdx.x] = sums[i] * share;
  __syncthreads();
  if (team != 0) return;
  Pack<T> result;
  SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
    float sum = 0;
    for (int other = 0; other < teams; ++other) sum += by_thread[i * blockDim.x + other * lanes + threadIdx.x];
    result.Set(i, sum);
  }
  result.Store(args.result, (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * args.head_dim + column, count);
}

SLUICE_KERNEL(sluice_paged_attention, PagedAttention, kPagedAttentionThreads) {
  WithType(args.dtype, [&]<typename T>(T) { AttendToPages<T>(args); });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_PAGED_ATTENTION_CUH_
