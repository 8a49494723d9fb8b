// The clipped importance-ratio loss of PPO and GRPO, as a language model's target asks for it.

#ifndef SLUICE_NN_CLIPPED_LOSS_H_
#define SLUICE_NN_CLIPPED_LOSS_H_

#include <optional>

#include "absl/status/status.h"
#include "sluice/nn/layer.h"

namespace sluice {

// A token's ratio counts only between 1 - `low` and 1 + `high`. `kl` is the coefficient of the KL term.
struct ClipOptions {
  double low = 0.2;
  double high = 0.2;
  double kl = 0;
};

// The metrics of the clipped loss: the share of tokens whose ratio was clipped, and the mean KL estimate.
inline constexpr char kClipFraction[] = "clip_fraction";
inline constexpr char kKl[] = "kl";

// With p a token's log-probability, r = exp(p - old) and d = reference - p, the token's loss is
//   -min(r * advantage, clip(r) * advantage) + kl * (exp(d) - d - 1).
// All tensors have the shape of `tokens`, and all but `tokens` and `advantages` may be undefined.
struct ClippedTarget {
  // Returns Microbatch::target for a model that has been through AllowClippedLoss().
  Value Pack() const;
  // Returns nothing for any other target.
  static std::optional<ClippedTarget> Unpack(const Value& target);

  // Returns bad input for a wrong shape, dtype or number. The tensors must be on the CPU.
  absl::Status Check() const;
  // Returns the weighted sum of the losses of the tokens that are not `ignored`, and adds the metrics to `context`.
  LossTerms Score(const at::Tensor& log_probabilities, int64_t ignored, LayerContext& context) const;

  at::Tensor tokens;
  at::Tensor weights;
  at::Tensor advantages;
  // Under the weights that sampled the tokens. If undefined, those are the present weights, and every ratio is 1.
  at::Tensor old_log_probabilities;
  // Under the reference model. The KL term needs them.
  at::Tensor reference_log_probabilities;
  ClipOptions options;
};

}  // namespace sluice

#endif  // SLUICE_NN_CLIPPED_LOSS_H_
