#include "sluice/engine/generation/draw.h"

#include <algorithm>

#include "ATen/ops/cat.h"
#include "ATen/ops/constant_pad_nd.h"

namespace sluice {
namespace {

// Returns running sums along each row, as integers: exact, so the same on every device and in every batch.
at::Tensor RunningSums(const at::Tensor& odds) { return odds.mul(0x1p40).to(at::kLong).cumsum(1); }

// Returns the index [rows, 1] at which each row's running sum passes the share `uniform` of its total.
at::Tensor Pick(const at::Tensor& odds, const at::Tensor& uniform) {
  const at::Tensor sums = RunningSums(odds.div(odds.amax(1, /*keepdim=*/true)));
  const at::Tensor point = sums.narrow(1, -1, 1).mul(uniform).to(at::kLong);
  return sums.le(point).sum(1, /*keepdim=*/true).clamp_max(odds.size(1) - 1);
}

// Returns the least probability [rows, 1] that top-k and top-p keep.
at::Tensor Threshold(const at::Tensor& odds, const GenerateOptions& options) {
  const int64_t all = odds.size(1);
  const bool limited = options.top_k > 0 && options.top_k < all;
  // Sorting the whole vocabulary is slow on the CPU, and a few candidates usually hold the nucleus.
  for (int64_t count = limited ? options.top_k : odds.is_cpu() ? 256 : all;; count *= 16) {
    const at::Tensor best = std::get<0>(odds.topk(std::min(count, all), 1));
    if (options.top_p == 1) return best.narrow(1, -1, 1);
    const at::Tensor sums = RunningSums(best);
    const at::Tensor total =
        limited ? sums.narrow(1, -1, 1).to(at::kDouble) : sums.new_full({1, 1}, 0x1p40, at::kDouble);
    const at::Tensor last = sums.lt(total.mul(options.top_p)).sum(1, /*keepdim=*/true);
    if (limited || count >= all || last.max().item<int64_t>() < count)
      return best.gather(1, last.clamp_max(best.size(1) - 1));
  }
}

// Picks a block of the vocabulary and then a token in it, which spares a running sum over all tokens.
at::Tensor Draw(at::Tensor odds, const at::Tensor& uniforms) {
  constexpr int64_t kBlock = 128;
  const int64_t all = odds.size(1);
  if (all % kBlock != 0) odds = at::constant_pad_nd(odds, {0, kBlock - all % kBlock});
  const at::Tensor blocks = odds.unflatten(1, {-1, kBlock});
  const at::Tensor block = Pick(blocks.sum(2), uniforms.narrow(1, 0, 1));
  const at::Tensor within = blocks.gather(1, block.unsqueeze(2).expand({-1, 1, kBlock})).squeeze(1);
  // Logits that are not finite must still give a token of the vocabulary.
  return Pick(within, uniforms.narrow(1, 1, 1)).add(block, kBlock).clamp_max(all - 1);
}

}  // namespace

at::Tensor DrawTokens(const at::Tensor& logits, const at::Tensor& uniforms, const GenerateOptions& options) {
  const at::Tensor scores = logits.log_softmax(1, at::kFloat);
  at::Tensor tokens;
  // Below this temperature, the division would overflow.
  if (options.temperature < 1e-30) {
    tokens = logits.argmax(1, /*keepdim=*/true);
  } else {
    const at::Tensor odds = options.temperature == 1 ? scores.exp() : scores.div(options.temperature).softmax(1);
    if (options.top_k > 0 || options.top_p < 1) odds.masked_fill_(odds.lt(Threshold(odds, options)), 0);
    tokens = Draw(odds, uniforms);
  }
  return at::cat({tokens.to(at::kDouble), scores.gather(1, tokens).to(at::kDouble)}, 1);
}

}  // namespace sluice
