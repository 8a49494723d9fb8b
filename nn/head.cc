#include "sluice/nn/head.h"

#include "sluice/nn/ops/lm_head.h"

namespace sluice {

at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& input, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored, std::optional<int64_t> chunk_bytes) {
  return LmHeadLosses(context, input, table, targets, {.ignored = ignored, .chunk_bytes = chunk_bytes});
}

}  // namespace sluice
