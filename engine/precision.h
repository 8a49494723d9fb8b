// The dtypes of mixed-precision training.

#ifndef SLUICE_ENGINE_PRECISION_H_
#define SLUICE_ENGINE_PRECISION_H_

#include "c10/core/ScalarType.h"

namespace sluice {

// The dtypes that a pipeline's layers work in: LayerContext::precision and LayerContext::residual_precision.
struct Precision {
  // Takes the PipelineOptions fields of the same names. In fp16 the residual stream is fp32, since it can outgrow
  // fp16's range.
  Precision(at::ScalarType precision, bool fp32_residual)
      : matmul(precision), residual(precision == at::kBFloat16 && !fp32_residual ? at::kBFloat16 : at::kFloat) {}

  at::ScalarType matmul;
  at::ScalarType residual;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PRECISION_H_
