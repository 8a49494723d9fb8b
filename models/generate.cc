#include "sluice/models/generate.h"

#include "ATen/ops/tensor.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

int64_t Draw(const at::Tensor& output, const Sampling& sampling, const at::Generator& generator) {
  const at::Tensor logits = output.flatten().to(at::kDouble);
  if (sampling.temperature == 0) return logits.argmax().item<int64_t>();
  const auto [odds, order] = logits.div(sampling.temperature).softmax(0).sort(0, /*descending=*/true);
  const at::Tensor kept = odds.masked_fill(odds.cumsum(0).sub(odds).gt(sampling.top_p), 0);
  return order[kept.multinomial(1, /*replacement=*/false, generator).item<int64_t>()].item<int64_t>();
}

}  // namespace

absl::StatusOr<int32_t> NextToken(Pipeline& pipeline, int64_t sequence, std::span<const int32_t> tokens,
                                  const Sampling& sampling, const at::Generator& generator) {
  const MeshGroups& groups = pipeline.groups();
  if (tokens.empty()) return BadInput("generation needs at least one token to go on from");
  if (groups.pipeline->size() != groups.world->size())
    return BadInput("generation does not support data or tensor parallelism");
  // Sluice's own matmuls are tuned for many rows. Decoding has one row, on which LibTorch's are faster.
  const ReferenceScope reference;
  const at::Tensor input = at::tensor(at::ArrayRef(tokens.data(), tokens.size())).to(at::kLong).unsqueeze(0);
  SLUICE_ASSIGN_OR_RETURN(const Evaluation result,
                          pipeline.Forward({{input}}, {.loss = false, .sequences = {sequence}}));
  const absl::StatusOr<Value> token = CatchExceptions([&] {
    const Value own = result.outputs.empty() ? Value() : Draw(result.outputs[0].toTensor(), sampling, generator);
    return BroadcastValue(groups.world->communicator(), "the next token", own);
  });
  if (!token.ok()) return pipeline.session().Fail(token.status());
  return static_cast<int32_t>(token->toInt());
}

}  // namespace sluice
