// Casts, sums and rotations of runs of numbers.

#ifndef SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_
#define SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// To and from bf16 or fp16. Narrow() rounds to nearest even.
void Widen(DType dtype, const uint16_t* from, int64_t count, float* to);
void Narrow(DType dtype, const float* from, int64_t count, uint16_t* to);

// `sum` may be one of the terms.
void Add(const float* a, const float* b, int64_t count, float* sum);

// Rotary position embedding of one head. `table` holds `half` cosines and then `half` sines, which count times `sign`.
// `result` may be `head`.
void Rotate(const float* head, const float* table, int64_t half, float sign, float* result);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_
