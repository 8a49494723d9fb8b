// What the trainer needs to know of a model family.
#ifndef SLUICE_MODELS_LANGUAGE_MODEL_H_
#define SLUICE_MODELS_LANGUAGE_MODEL_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "sluice/nn/layer.h"

namespace sluice {

struct LanguageModel {
  int64_t vocabulary_size = 0;
  int64_t max_sequence_length = 0;
  // The model maps int64 tokens [batch, length] to logits. Its cost estimates are for `sequence_length`.
  std::function<Model(int64_t sequence_length)> make;
  // Its class in `transformers`, whose parameter names it shares.
  std::string architecture;
  // What files saved without the head leave off the front of each name.
  std::string base_prefix;
  // Whether a tensor that some files carry is no parameter, and can be left unread without losing anything.
  std::function<bool(std::string_view name)> is_redundant;
};

// Cross-entropy over int64 targets [batch, length], weighted by their count. A target of -100 is left out.
LossTerms NextTokenLoss(const Value& logits, const Value& targets);

}  // namespace sluice

#endif  // SLUICE_MODELS_LANGUAGE_MODEL_H_
