#include "sluice/engine/batch.h"

#include <algorithm>

#include "ATen/ops/cat.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {

absl::StatusOr<Batch> SplitBatch(const Value& input, const Value& target, int microbatches) {
  const std::vector<at::Tensor> tensors = TensorsOf(c10::ivalue::Tuple::create(input, target));
  const int64_t samples = tensors.empty() || tensors[0].dim() == 0 ? 0 : tensors[0].size(0);
  if (samples < 1 || microbatches < 1) return BadInput("a batch needs at least one sample and one microbatch");
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() > 0 && tensor.size(0) == samples) continue;
    return BadInput("a batch of ", Count(samples, "sample"), " holds a tensor of shape [",
                    absl::StrJoin(tensor.sizes(), ", "), "]");
  }
  Batch batch(std::min<int64_t>(samples, microbatches));
  for (int64_t i = 0; i < std::ssize(batch); ++i) {
    const Range part = EvenPart(samples, std::ssize(batch), i);
    const auto cut = [&](const at::Tensor& tensor) { return tensor.slice(0, part.start, part.end); };
    batch[i] = {MapTensors(input, cut), MapTensors(target, cut)};
  }
  return batch;
}

absl::StatusOr<Value> JoinSamples(std::span<const Value> parts) {
  if (parts.size() <= 1) return parts.empty() ? Value() : parts[0];
  std::vector<std::vector<at::Tensor>> columns(TensorsOf(parts[0]).size());
  for (const Value& part : parts) {
    const std::vector<at::Tensor> tensors = TensorsOf(part);
    if (tensors.size() != columns.size()) return BadInput("the microbatches' values differ in structure");
    for (size_t i = 0; i < tensors.size(); ++i) columns[i].push_back(tensors[i]);
  }
  const absl::StatusOr<Value> joined = CatchExceptions([&]() -> absl::StatusOr<Value> {
    size_t next = 0;
    return MapTensors(parts[0], [&](const at::Tensor&) { return at::cat(columns[next++]); });
  });
  return joined.ok() ? joined : BadInput("the microbatches' tensors cannot be joined: ", joined.status().message());
}

Batch ShareOf(const Batch& batch, int replica, int replicas) {
  const Range share = EvenPart(std::ssize(batch), replicas, replica);
  return {batch.begin() + share.start, batch.begin() + share.end};
}

}  // namespace sluice
