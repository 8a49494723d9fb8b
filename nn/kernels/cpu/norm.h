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

// Computes a row's statistics for LayerNorm if `centred`, and otherwise for RMSNorm.
Moments MomentsOf(const float* row, int64_t width, bool centred, float epsilon);

// Computes output = (row - mean) * rstd * weight + bias. `bias` may be null.
void Normalise(const float* row, int64_t width, Moments moments, const float* weight, const float* bias, float* output);

struct NormRowGradients {
  const float* output;
  // A gradient from the residual stream that is added to the input's gradient, or null.
  const float* extra;
  // Receives the input's gradient. It may alias `output`.
  float* input;
  // The weight's gradient, which is accumulated into, or null.
  float* weight;
};

void NormaliseBackward(const float* row, int64_t width, bool centred, Moments moments, const float* weight,
                       const NormRowGradients& gradients);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_NORM_H_
