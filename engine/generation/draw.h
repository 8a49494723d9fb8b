// Draws tokens from logits.

#ifndef SLUICE_ENGINE_GENERATION_DRAW_H_
#define SLUICE_ENGINE_GENERATION_DRAW_H_

#include "ATen/core/Tensor.h"
#include "sluice/engine/generate_options.h"

namespace sluice {

// Draws a token from each row of `logits`, with that row of the doubles `uniforms` [rows, 2], which are in [0, 1). No
// row depends on another. Returns doubles [rows, 2]: the token, and its log-probability.
at::Tensor DrawTokens(const at::Tensor& logits, const at::Tensor& uniforms, const GenerateOptions& options);

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATION_DRAW_H_
