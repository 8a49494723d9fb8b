// Cross-entropy and its gradient, in two reads of the logits and one write. A block handles each row.

#ifndef SLUICE_NN_KERNELS_CUDA_CROSS_ENTROPY_CUH_
#define SLUICE_NN_KERNELS_CUDA_CROSS_ENTROPY_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

template <typename T, bool kCapped>
SLUICE_DEVICE void CrossEntropyOfRow(const CrossEntropy& args) {
  const float inverse_cap = kCapped ? 1 / args.soft_cap : 0;
  const auto capped = [&](float logit) { return kCapped ? args.soft_cap * tanhf(logit * inverse_cap) : logit; };
  const int64_t row = blockIdx.x;
  const int64_t start = row * args.stride;
  const int64_t target = args.targets[row];
  const bool ignored = target == args.ignored;

  // An online softmax: `sum` is that of exp(logit - largest) over this thread's logits so far. `largest` starts finite,
  // so that logits of minus infinity count as zero and not as NaN.
  float largest = -3e38F;
  float sum = 0;
  // Stays NaN if the target is no class.
  float target_logit = NAN;
  for (int64_t j = FirstColumn(); j < args.classes; j += ColumnStride()) {
    const int64_t count = args.classes - j;
    const Pack<T> stored = Pack<T>::Load(args.logits, start + j, count);
    float logits[kPack];
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) logits[i] = capped(stored[i]);
    float next = largest;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) next = i < count ? fmaxf(next, logits[i]) : next;
    sum *= __expf(largest - next);
    largest = next;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) sum += i < count ? __expf(logits[i] - largest) : 0;
  }
  const bool valid = target >= 0 && target < args.classes;
  // The thread that will overwrite the target's logit is the one that reads it.
  const bool has_target = valid ? target / kPack % blockDim.x == threadIdx.x : threadIdx.x == 0;
  if (valid && has_target) target_logit = capped(Pack<T>::Load(args.logits, start + target, 1)[0]);
  const float overall = BlockReduce<Maximum>(largest);
  sum = BlockReduce<Plus>(sum * __expf(largest - overall));
  if (has_target && args.losses != nullptr) args.losses[row] = ignored ? 0 : overall - target_logit + logf(sum);
  if (!args.differentiate) return;

  const float factor = !valid ? NAN : args.weights != nullptr ? args.scale * args.weights[row] : args.scale;
  const float share = factor / sum;
  for (int64_t j = FirstColumn(); j < args.classes; j += ColumnStride()) {
    Pack<T> logits = Pack<T>::Load(args.logits, start + j, args.classes - j);
    const int64_t place = target - j;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
      const float logit = capped(logits[i]);
      const float slope = kCapped ? 1 - logit * inverse_cap * logit * inverse_cap : 1;
      logits.Set(i, ignored ? 0 : (__expf(logit - overall) * share - (place == i ? factor : 0)) * slope);
    }
    logits.Store(args.logits, start + j, args.classes - j);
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
