// RMSNorm and LayerNorm of one row, in fp32.

#ifndef SLUICE_NN_KERNELS_CPU_NORM_H_
#define SLUICE_NN_KERNELS_CPU_NORM_H_

#include <cstdint>

namespace sluice::kernels::cpu {

struct Moments {
  // Zero for RMSNorm.
  float mean;
  // The reciprocal of the standard deviation.
  float rstd;
};

Moments MomentsOf(const float* row, int64_t width, bool centred, float epsilon);

// `bias` may be null.
void Normalise(const float* row, int64_t width, Moments moments, const float* weight, const float* bias, float* output);

struct NormRowGradients {
  const float* output;
  // Added to the input's gradient, unless it is null.
  const float* extra;
  // It may take the place of `output`.
  float* input;
  // Added to, unless it is null.
  float* weight;
};

void NormaliseBackward(const float* row, int64_t width, bool centred, Moments moments, const float* weight,
                       const NormRowGradients& gradients);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_NORM_H_
