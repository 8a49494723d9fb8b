// The vocabulary head and its loss in one, so that the logits never need more than a bounded amount of memory.

#ifndef SLUICE_NN_HEAD_H_
#define SLUICE_NN_HEAD_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"

namespace sluice {

// The cross-entropy of `input` times `table` [vocabulary, width] against int64 `targets`, in the shape of those. It is
// zero where a target equals `ignored`. The table's gradient is queued, as in ops.h.
//
// It works on as many tokens at a time as have `chunk_bytes` of logits: by default 64 MiB on the CPU and 1 GiB on a
// GPU. If that is all of them, it keeps their logits, which become their own gradient in place. If not, it keeps none,
// and works them out again for the backward pass, and once more for a W that comes later.
at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& input, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored,
                            std::optional<int64_t> chunk_bytes = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_NN_HEAD_H_
