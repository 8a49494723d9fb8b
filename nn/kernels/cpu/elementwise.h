// Elementwise CPU kernels: dtype casts, addition and rotary position embedding (RoPE).

#ifndef SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_
#define SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// CastToFloat() casts bf16 or fp16 to fp32. CastFromFloat() casts fp32 to bf16 or fp16, rounding to nearest even.
void CastToFloat(DType dtype, const uint16_t* from, int64_t count, float* to);
void CastFromFloat(DType dtype, const float* from, int64_t count, uint16_t* to);

// Computes sum = a + b. `sum` may alias `a` or `b`.
void Add(const float* a, const float* b, int64_t count, float* sum);

// Rotary position embedding of the first 2 * `half` elements of one head. The sines are multiplied by `sign`, which is
// -1 for the backward pass. `result` may alias `head`.
void ApplyRope(const float* head, const float* cosines, const float* sines, int64_t half, float sign, float* result);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ELEMENTWISE_H_
