// Cross-entropy and its gradient, in two reads of the logits and one write. A block handles each row.
// The second read goes from the row's end to its start, so that it finds in the L2 cache what the first read last.

#ifndef SLUICE_NN_KERNELS_CUDA_CROSS_ENTROPY_CUH_
#define SLUICE_NN_KERNELS_CUDA_CROSS_ENTROPY_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

template <typename T, bool kCapped>
SLUICE_DEVICE void CrossEntropyOfRow(const CrossEntropy& args) {
  const float inverse_cap = kCapped ? 1 / args.soft_cap : 0;
  const auto capped = [&](float logit) { return kCapped ? args.soft_cap * tanhf(logit * inverse_cap) : logit; };
  const int64_t row = blockIdx.x;
  auto* const stored_row = static_cast<typename T::Bits*>(args.logits) + row * args.stride;
  const int64_t target = args.targets[row];
  const bool ignored = target == args.ignored;
  // Columns have 32 bits, without which the kernel would spill registers.
  const auto classes = static_cast<int>(args.classes);
  const auto stride = static_cast<int>(ColumnStride());
  // A multiprocessor holds only one block, so each thread must keep several loads in flight to use the bandwidth.
  constexpr int kInFlight = (kCapped ? 4 : 8) / sizeof(typename T::Bits);
  const int rounds = (classes - 1) / (kInFlight * stride) + 1;
  const auto for_packs_of = [&](int round, const auto& body) {
    const auto column = [&](int k) { return (round * kInFlight + k) * stride + static_cast<int>(FirstColumn()); };
    Pack<T> packs[kInFlight];
    SLUICE_UNROLL for (int k = 0; k < kInFlight; ++k) {
      packs[k] = Pack<T>::Load(stored_row, column(k), classes - column(k));
    }
    SLUICE_UNROLL for (int k = 0; k < kInFlight; ++k) {
      if (column(k) < classes) body(packs[k], column(k));
    }
  };

  // An online softmax: `sum` is that of exp(logit - largest) over this thread's logits so far. `largest` starts finite,
  // so that logits of minus infinity count as zero and not as NaN.
  float largest = -3e38F;
  float sum = 0;
  // Stays NaN if the target is no class.
  float target_logit = NAN;
  for (int round = 0; round < rounds; ++round) {
    for_packs_of(round, [&](Pack<T>& stored, int column) {
      float logits[kPack];
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) logits[i] = i < classes - column ? capped(stored[i]) : -INFINITY;
      float next = largest;
      SLUICE_UNROLL for (const float logit : logits) next = fmaxf(next, logit);
      sum *= __expf(largest - next);
      largest = next;
      SLUICE_UNROLL for (const float logit : logits) sum += __expf(logit - largest);
    });
  }
  const bool valid = target >= 0 && target < args.classes;
  // The thread that will overwrite the target's logit is the one that reads it.
  const bool has_target = valid ? target / kPack % blockDim.x == threadIdx.x : threadIdx.x == 0;
  if (valid && has_target) target_logit = capped(Pack<T>::Load(stored_row, target, 1)[0]);
  const float overall = BlockReduce<Maximum>(largest);
  sum = BlockReduce<Plus>(sum * __expf(largest - overall));
  if (has_target && args.losses != nullptr) args.losses[row] = ignored ? 0 : overall - target_logit + logf(sum);
  if (!args.differentiate) return;

  const float factor = !valid ? NAN : args.weights != nullptr ? args.scale * args.weights[row] : args.scale;
  const float share = factor / sum;
  for (int round = rounds - 1; round >= 0; --round) {
    for_packs_of(round, [&](Pack<T>& logits, int column) {
      const int place = valid ? static_cast<int>(target) - column : -1;
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        const float logit = capped(logits[i]);
        const float slope = kCapped ? 1 - logit * inverse_cap * logit * inverse_cap : 1;
        logits.Set(i, (__expf(logit - overall) * share - (place == i ? factor : 0)) * slope);
      }
      (ignored ? Pack<T>() : logits).template Store</*kStreaming=*/true>(stored_row, column, classes - column);
    });
  }
}

SLUICE_KERNEL(sluice_cross_entropy, CrossEntropy, kCrossEntropyThreads) {
  WithType(args.dtype, [&]<typename T>(T) { CrossEntropyOfRow<T, false>(args); });
}

SLUICE_KERNEL(sluice_capped_cross_entropy, CrossEntropy, kCrossEntropyThreads) {
  WithType(args.dtype, [&]<typename T>(T) { CrossEntropyOfRow<T, true>(args); });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_CROSS_ENTROPY_CUH_
