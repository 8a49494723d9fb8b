// What the trainer needs to know of a model family.
#ifndef SLUICE_MODELS_LANGUAGE_MODEL_H_
#define SLUICE_MODELS_LANGUAGE_MODEL_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "sluice/models/flops.h"
#include "sluice/models/lora.h"
#include "sluice/nn/layer.h"

namespace sluice {

struct LanguageModel {
  int64_t vocabulary_size = 0;
  int64_t max_sequence_length = 0;
  // The model takes int64 tokens [batch, length]. Its cost estimates are for `sequence_length`. With `lora`, only that
  // is trained.
  std::function<Model(int64_t sequence_length, const std::optional<Lora>& lora)> make;
  // Its class in `transformers`, whose parameter names it shares.
  std::string architecture;
  // What files saved without the head leave off the front of each name.
  std::string base_prefix;
  // As in Lora.
  bool transposed = false;
  // Whether a tensor that some files carry is no parameter, and can be left unread without losing anything.
  std::function<bool(std::string_view name)> is_redundant;
  ModelWork work;
};

// A target that is left out.
inline constexpr int64_t kIgnoredTarget = -100;

// A microbatch's input is int64 tokens [batch, length]. Its target is the int64 token that should follow each, in the
// same shape, or a tuple of those and a floating-point weight for each.

// The last step of a model's head, from its normalised input to the log-probability of each of the context's targets,
// or zero for one that is left out. The table is partitioned by row. While decoding, it gives the logits after the last
// token instead. In training it forms its gradients at once, so the model's loss must be NextTokenLoss().
at::Tensor TargetLogProbabilities(LayerContext& context, const at::Tensor& input, const Parameter& table);

// The weighted sum of the targets' cross-entropies, and the sum of their weights.
LossTerms NextTokenLoss(const Value& log_probabilities, const Value& target, LayerContext& context);

// Returns a model that has NextTokenLoss() and the side inputs of models/side_inputs.h, but no layers yet.
Model EmptyLanguageModel();

// Bad input unless such a model can take these CPU tensors.
absl::Status CheckTokens(const Value& input, const Value& target, int64_t vocabulary_size, int64_t max_sequence_length);

}  // namespace sluice

#endif  // SLUICE_MODELS_LANGUAGE_MODEL_H_
