#ifndef SLUICE_ENGINE_PRECISION_H_
#define SLUICE_ENGINE_PRECISION_H_

#include "c10/core/ScalarType.h"

namespace sluice {

// The dtypes that a pipeline's layers work in, as in LayerContext.
struct Precision {
  // From the fields of PipelineOptions. In fp16 the residual stream is fp32, since it can outgrow fp16's range.
  Precision(at::ScalarType precision, bool fp32_residual)
      : matmul(precision), residual(precision == at::kBFloat16 && !fp32_residual ? at::kBFloat16 : at::kFloat) {}

  at::ScalarType matmul;
  at::ScalarType residual;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PRECISION_H_
