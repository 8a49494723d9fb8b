// What the trainer needs to know about a built-in language model, and the LM head and loss that all families share.
#ifndef SLUICE_MODELS_LANGUAGE_MODEL_H_
#define SLUICE_MODELS_LANGUAGE_MODEL_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "sluice/models/flops.h"
#include "sluice/models/lora.h"
#include "sluice/models/model_shape.h"
#include "sluice/models/stacked_tensor.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops/lm_head.h"

namespace sluice {

// What a model that is not built in has in place of HfWeights' own lookup by name. The functions may throw.
struct ForeignWeights {
  // Checks the weight files against the model. Returns the dtype in which they hold each parameter, and appends the
  // names of their other tensors to `unused`.
  std::function<std::map<std::string, at::ScalarType>(std::vector<std::string>& unused)> check;
  std::function<at::Tensor(const std::string& name)> read;
};

struct LanguageModel {
  // Returns the declarations of the model's parameters. The embedding comes first, and again last if the head shares
  // it.
  std::deque<Parameter> Parameters(const std::optional<Lora>& lora) const {
    return declare ? declare(lora) : make(1, lora).DeclaredParameters();
  }

  int64_t vocabulary_size = 0;
  int64_t max_sequence_length = 0;
  // Builds the model, whose input is int64 tokens [batch, length]. The layers' cost estimates assume `sequence_length`,
  // which also chooses LongRoPE's factors. If `lora` is set, only the adapter is trained.
  std::function<Model(int64_t sequence_length, const std::optional<Lora>& lora)> make;
  // The name of the model's class in `transformers`. The parameters have the same names as in that class.
  std::string architecture;
  // `base_model_prefix` in `transformers`, plus a dot, such as "model.". A file saved without the LM head omits it from
  // parameter names.
  std::string base_prefix;
  // Whether linear weights are stored as [in, out], as in GPT-2. See Lora::transposed.
  bool transposed = false;
  // Returns whether a tensor that some weight files carry is not a parameter, and so can safely be skipped.
  std::function<bool(std::string_view name)> is_redundant;
  ModelFlops work;
  ModelShape shape;
  // The other forms in which weight files may hold the parameters.
  std::vector<StackedTensor> stacks;

  // These are set only for a model that is not built in, which has no `work` and no `shape`. `declare` gives
  // Parameters() more cheaply than `make` could. `files` join or replace the files of an export.
  std::optional<ForeignWeights> foreign;
  std::function<std::deque<Parameter>(const std::optional<Lora>& lora)> declare;
  std::map<std::string, std::string> files;
};

// A target token that does not count towards the loss, like `ignore_index` in PyTorch.
inline constexpr int64_t kIgnoredTarget = -100;

// The auxiliary loss and the metric of a model with experts. The metric is the share of a layer's rows that its most
// loaded expert gets, averaged over layers and microbatches.
inline constexpr char kRouterLoss[] = "router_loss";
inline constexpr char kMaxExpertShare[] = "max_expert_share";

// A microbatch's input is int64 tokens [batch, length]. Its target is the int64 next token for each position, in the
// same shape, or a tuple of those tokens and a floating-point loss weight for each, or a ClippedTarget.

// Splits a target into its tokens and their loss weights. The weights are None if the target has none.
std::pair<Value, Value> UnpackTarget(const Value& target);
bool IsTokenMatrix(const Value& value);

// The LM head. From the normalised hidden states `input`, returns the log-probability of each of the context's targets,
// or zero for kIgnoredTarget. `table` is the head's weight, which tensor parallelism shards by vocabulary row. While
// generating, returns the logits of the next tokens instead. With NextTokenLoss() and no tensor parallelism, the head
// computes its gradients during the forward pass, so nothing else may then use its output. For `waiting`, see
// HeadOptions.
at::Tensor TargetLogProbabilities(LayerContext& context, const at::Tensor& input, const Parameter& table,
                                  const std::optional<HeadAdapter>& adapter = std::nullopt, double soft_cap = 0,
                                  WaitingGradients* waiting = nullptr);

// Returns the weighted sum of the targets' cross-entropies, or of a ClippedTarget's losses, and the sum of the weights.
LossTerms NextTokenLoss(const Value& log_probabilities, const Value& target, LayerContext& context);

// Returns a model that has NextTokenLoss() and the side inputs of models/side_inputs.h, but no layers yet.
Model EmptyLanguageModel(const GenerationLimits& limits, const std::optional<Lora>& lora);

// Returns bad input unless `input` and `target`, which must be on the CPU, have the dtypes and shapes that a language
// model takes, and fit its vocabulary and its maximum sequence length.
absl::Status CheckTokens(const Value& input, const Value& target, int64_t vocabulary_size, int64_t max_sequence_length);

}  // namespace sluice

#endif  // SLUICE_MODELS_LANGUAGE_MODEL_H_
