// Megatron-style tensor parallelism, on parameters that are declared with a Partition.
//
// A tensor is either replicated, the same on all ranks of the tensor-parallel group, or sharded along its last
// dimension. All ranks must make the same calls. Without a tensor-parallel group these are the plain operations, bit
// for bit.

#ifndef SLUICE_NN_TENSOR_PARALLEL_H_
#define SLUICE_NN_TENSOR_PARALLEL_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/random.h"

namespace sluice {

// The identity, whose gradient is all-reduced, like Megatron's copy_to_tensor_model_parallel_region(). Use it on a
// replicated tensor that each rank goes on to use in its own way.
at::Tensor EnterShards(const LayerContext& context, const at::Tensor& input);

// Takes a replicated input and returns a sharded output. The weight and the bias are sharded by output feature.
at::Tensor ColumnParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                                const Parameter* bias, WeightLayout layout = WeightLayout::kOutIn);

// Takes a sharded input and returns a replicated output. The weight is sharded by input feature, and the bias is
// replicated.
at::Tensor RowParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                             const Parameter* bias, WeightLayout layout = WeightLayout::kOutIn);

// Takes replicated indices and returns their rows, replicated. The table is sharded by row.
at::Tensor VocabularyParallelEmbedding(LayerContext& context, const at::Tensor& indices, const Parameter& table);

// Returns the replicated cross-entropy [N] of sharded `logits` [N, vocabulary shard] against `targets` [N]. It is zero
// where a target equals `ignored`. Each rank sends only two numbers for each target.
at::Tensor VocabularyParallelCrossEntropy(LayerContext& context, const at::Tensor& logits, const at::Tensor& targets,
                                          int64_t vocabulary_size, int64_t ignored);

// A layer's random numbers are the same on all ranks of the tensor-parallel group, as replicated tensors need. While
// this scope lives they differ between the ranks, as sharded tensors need.
class ShardedRandomScope {
 public:
  ShardedRandomScope(LayerContext& context, at::Device device);

 private:
  std::optional<RandomScope> scope_;
};

}  // namespace sluice

#endif  // SLUICE_NN_TENSOR_PARALLEL_H_
