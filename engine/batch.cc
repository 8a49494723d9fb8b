#include "sluice/engine/batch.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {

absl::StatusOr<Batch> SplitBatch(const Value& input, const Value& target, int64_t samples, int microbatches) {
  if (samples < 1 || microbatches < 1) return BadInput("a batch needs at least one sample and one microbatch");
  for (const Value* value : {&input, &target}) {
    for (const at::Tensor& tensor : TensorsOf(*value)) {
      if (tensor.dim() > 0 && tensor.size(0) == samples) continue;
      return BadInput("a batch of ", Count(samples, "sample"), " holds a tensor of shape [",
                      absl::StrJoin(tensor.sizes(), ", "), "]");
    }
  }
  const int64_t parts = std::min<int64_t>(samples, microbatches);
  Batch batch;
  for (int64_t part = 0, first = 0; part < parts; ++part) {
    const int64_t size = samples / parts + (part < samples % parts ? 1 : 0);
    const auto cut = [&](const at::Tensor& tensor) { return tensor.narrow(0, first, size); };
    batch.push_back({MapTensors(input, cut), MapTensors(target, cut)});
    first += size;
  }
  return batch;
}

}  // namespace sluice
