// Optimizer steps in float32, each of which scales the gradients, steps and zeroes them in one pass.

#ifndef SLUICE_NN_KERNELS_UPDATE_H_
#define SLUICE_NN_KERNELS_UPDATE_H_

#include <cstdint>

namespace sluice::kernels {

struct Update {
  float* values;
  float* gradients;
  int64_t count;
  // Of the gradients.
  float divisor;
  double lr;
  double weight_decay;
};

// `step` counts from 1.
void AdamW(const Update& update, float* mean, float* square, double beta1, double beta2, double epsilon, int64_t step);

// `velocity` may be null.
void Sgd(const Update& update, float* velocity, double momentum);

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_UPDATE_H_
