// The token embedding and the LM head, each with a LoRA adapter or a trained copy if the job asks for one.

#ifndef SLUICE_MODELS_TOKEN_TABLES_H_
#define SLUICE_MODELS_TOKEN_TABLES_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "sluice/models/building_blocks.h"
#include "sluice/nn/ops/waiting_gradients.h"

namespace sluice {

class TokenEmbedding {
 public:
  // `spec` is the table [vocabulary, hidden_size], whose name ends in ".weight". The `padding` token's row gets no
  // gradient.
  TokenEmbedding(const ParameterFactory& factory, const ParameterSpec& spec,
                 std::optional<int64_t> padding = std::nullopt);

  // Returns the rows of `ids`, in the precision of the residual stream.
  at::Tensor operator()(LayerContext& context, const at::Tensor& ids) const;

 private:
  const Parameter* table_;
  const Parameter* lora_a_ = nullptr;
  const Parameter* lora_b_ = nullptr;
  double scale_ = 1;
  std::optional<int64_t> padding_;
};

class LmHead {
 public:
  // In a model with tied embeddings, `spec` is the embedding's. As in PEFT, an adapter or a trained copy of either does
  // not affect the other.
  LmHead(const ParameterFactory& factory, const ParameterSpec& spec, double soft_cap = 0);

  // Returns TargetLogProbabilities() of the normalised hidden states.
  at::Tensor operator()(LayerContext& context, const at::Tensor& input) const;

 private:
  const Parameter* table_;
  const Parameter* lora_a_ = nullptr;
  const Parameter* lora_b_ = nullptr;
  double scale_ = 1;
  double dropout_ = 0;
  double soft_cap_;
  std::shared_ptr<WaitingGradients> waiting_ = std::make_shared<WaitingGradients>();
};

}  // namespace sluice

#endif  // SLUICE_MODELS_TOKEN_TABLES_H_
