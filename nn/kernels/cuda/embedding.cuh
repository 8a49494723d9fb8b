// The embedding's gradient, without atomics: the block of an id's first token adds up all tokens with that id.

#ifndef SLUICE_NN_KERNELS_CUDA_EMBEDDING_CUH_
#define SLUICE_NN_KERNELS_CUDA_EMBEDDING_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

// The grid is (tokens in sorted order, tiles of columns).
SLUICE_KERNEL(sluice_embedding_backward, EmbeddingBackward, kElementwiseThreads) {
  const int64_t first = blockIdx.x;
  const int64_t id = args.ids[first];
  if (first > 0 && args.ids[first - 1] == id) return;
  const int64_t column = OwnColumn();
  const int64_t count = args.width - column;
  Floats sum = Floats::Load(args.table_gradient, id * args.width + column, count);
  WithType(args.dtype, [&]<typename T>(T) {
    // Padding gives one id thousands of tokens, so their rows are loaded several at a time.
    constexpr int kInFlight = 8;
    for (int64_t next = first; next < args.tokens && args.ids[next] == id; next += kInFlight) {
      int64_t tokens[kInFlight];
      SLUICE_UNROLL for (int k = 0; k < kInFlight; ++k) {
        const int64_t place = next + k < args.tokens ? next + k : first;
        const int64_t token = args.order[place];
        tokens[k] = place == next + k && args.ids[place] == id ? token : -1;
      }
      Pack<T> terms[kInFlight];
      SLUICE_UNROLL for (int k = 0; k < kInFlight; ++k) {
        terms[k] = Pack<T>::Load(args.gradient, tokens[k] * args.width + column, tokens[k] < 0 ? 0 : count);
      }
      SLUICE_UNROLL for (const Pack<T>& term : terms) {
        SLUICE_UNROLL for (int i = 0; i < kPack; ++i) sum.Set(i, sum[i] + term[i]);
      }
    }
  });
  sum.Store(args.table_gradient, id * args.width + column, count);
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_EMBEDDING_CUH_
