// Megatron-style tensor parallelism, on parameters that are declared with a Partition.
//
// A tensor is either replicated, the same on all ranks of the tensor group, or sharded along its last dimension. All
// ranks must make the same calls. Without a tensor group these are the plain operations, bit for bit.

#ifndef SLUICE_NN_TENSOR_PARALLEL_H_
#define SLUICE_NN_TENSOR_PARALLEL_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/random.h"

namespace sluice {

// For a replicated tensor that each rank goes on to use in its own way: its gradient is the sum of theirs.
at::Tensor EnterShards(const LayerContext& context, const at::Tensor& input);

// From replicated to sharded. The weight and the bias are partitioned by output.
at::Tensor ColumnParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                                const Parameter* bias, WeightLayout layout = WeightLayout::kOutIn);

// From sharded to replicated. The weight is partitioned by input, and the bias not at all.
at::Tensor RowParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                             const Parameter* bias, WeightLayout layout = WeightLayout::kOutIn);

// From replicated indices to their replicated rows. The table is partitioned by row.
at::Tensor VocabularyParallelEmbedding(LayerContext& context, const at::Tensor& indices, const Parameter& table);

// The replicated cross-entropy [N] of sharded `logits` [N, part of the vocabulary] against `targets` [N]. It is zero
// for those equal to `ignored`. Only two numbers for each target cross between the ranks.
at::Tensor VocabularyParallelCrossEntropy(LayerContext& context, const at::Tensor& logits, const at::Tensor& targets,
                                          int64_t vocabulary_size, int64_t ignored);

// A layer's random numbers are the same on all ranks of the group, as replicated tensors need. While this lives they
// differ, as sharded ones need.
class ShardedRandomScope {
 public:
  ShardedRandomScope(LayerContext& context, at::Device device);

 private:
  std::optional<RandomScope> scope_;
};

}  // namespace sluice

#endif  // SLUICE_NN_TENSOR_PARALLEL_H_
