// The building blocks that the model families share: parameters, linear projections with LoRA, the residual stream and
// attention.

#ifndef SLUICE_MODELS_BUILDING_BLOCKS_H_
#define SLUICE_MODELS_BUILDING_BLOCKS_H_

#include <optional>
#include <string>
#include <vector>

#include "sluice/models/lora.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/nn/ops/norm.h"

namespace sluice {

// Declares the base model's parameters, which are frozen if there is a LoRA adapter.
struct ParameterFactory {
  const Parameter& Declare(ParameterSpec spec) const {
    spec.trainable = !lora;
    return builder.Declare(std::move(spec));
  }

  // Declares a norm's weight, and for LayerNorm its bias. Both stay in fp32, because in bf16 a small update to a weight
  // near 1 would be rounded away.
  NormWeights DeclareNorm(const std::string& name, int64_t size, bool biased, double epsilon, double offset = 0) const;

  // Returns how many units of `size` inputs tensor parallelism must keep together, so that it cuts no block of NF4.
  int64_t UnitsTogether(int64_t size) const;

  LayerBuilder& builder;
  const std::optional<Lora>& lora;
};

// Initialises the A matrix of a linear layer with `in` inputs, as PEFT does.
Initializer LoraInitializer(int64_t in);

// Linear layers that share one input, such as Q, K and V, fused into one matmul, with their LoRA adapters. The result
// is their outputs concatenated along the last dimension. Under tensor parallelism, a layer's first projection is
// column-parallel (sharded by output) and its last is row-parallel (sharded by input).
class Projection {
 public:
  struct Output {
    // The module's name, without ".weight" or ".bias".
    std::string name;
    int64_t size;
    // Tensor parallelism splits each of `sections` parts (such as Q, K and V) at multiples of `unit` (such as a head).
    // It splits the output of a column-parallel projection, and the input of a row-parallel one.
    int64_t unit = 1;
    int64_t sections = 1;
    // See Partition::first_section.
    int64_t first_section = 1;
  };

  struct Spec {
    // A row-parallel projection, or one with the kInOut layout, must have exactly one output.
    std::vector<Output> outputs;
    int64_t in;
    bool biased;
    double init_std;
    bool column_parallel;
    WeightLayout layout = WeightLayout::kOutIn;
    // An expert's projection has no adapters, and is in one stack with those of the layer's other experts.
    std::optional<ExpertIndex> expert;
  };

  Projection(const ParameterFactory& factory, const Spec& spec);

  // Applies the projection and its adapters. If `with_bias` is false, the caller must add bias() itself.
  at::Tensor operator()(LayerContext& context, const at::Tensor& input, bool with_bias = true) const;

  const LinearWeights& base() const { return base_; }
  // Returns the bias of a projection that has one output.
  const Parameter* bias() const { return base_.biases.at(0); }

 private:
  // Returns `input` times each adapter's A matrix, concatenated along the last dimension.
  at::Tensor AdapterHidden(LayerContext& context, const at::Tensor& input) const;

  // Declares the weight of one output in NF4. `stack` and `cut` are those of a weight [out, in].
  void DeclareQuantized(const ParameterFactory& factory, const Spec& spec, const Output& output,
                        const std::string& stack, const Partition& cut);

  bool column_parallel_;
  LinearWeights base_;
  // The adapters' A matrices, and for each output its B matrix, or null if the output has no adapter.
  LinearWeights lora_a_;
  std::vector<const Parameter*> lora_b_;
  double scale_ = 1;
  double dropout_ = 0;
};

// The start and end of a pre-norm attention or MLP layer. EnterResidual() returns the residual stream and its
// normalised value, and LeaveResidual() adds the layer's update to the stream. Within a stage the add is deferred: the
// next layer receives the tuple (stream, update), so that one kernel fuses the add with its norm. The result is
// bit-identical either way.
NormResult EnterResidual(const LayerContext& context, const Value& input, const NormWeights& norm);
Value LeaveResidual(const LayerContext& context, const at::Tensor& stream, const at::Tensor& update);

// Runs SelfAttention() on this tensor-parallel rank's heads. Dropout applies only in training, and each rank draws its
// own masks.
at::Tensor ShardedAttention(LayerContext& context, const at::Tensor& qkv, AttentionSpec spec);

// The positions of a microbatch's tokens in their sequences, from the side inputs or from the state of generation.
struct TokenPositions {
  // Reads the positions for an input of shape [batch, length, ...]. Throws if the side inputs do not fit that shape.
  TokenPositions(const LayerContext& context, const at::Tensor& input, int64_t max_positions);

  // The position of each row's first token, unless `positions` is defined.
  int64_t first = 0;
  // One more than the largest position.
  int64_t end = 0;
  // The packed documents and the tokens' positions, for the fields of AttentionSpec with the same names.
  std::optional<Documents> documents;
  at::Tensor positions;
};

// Appends a layer to `model`. The planner's estimate of the layer's cost comes from `multiply_adds` and from
// `elements_written`. Layers with the same non-empty `kind` are timed once. Both are counted per token.
void AddLayer(Model& model, std::string name, std::string kind, std::function<Layer(LayerBuilder&)> build,
              int64_t multiply_adds, int64_t elements_written);

}  // namespace sluice

#endif  // SLUICE_MODELS_BUILDING_BLOCKS_H_
