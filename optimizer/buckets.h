// The memory of a rank's parameters and gradients.

#ifndef SLUICE_OPTIMIZER_BUCKETS_H_
#define SLUICE_OPTIMIZER_BUCKETS_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/nn/kernels/args.h"
#include "sluice/nn/master_weights.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// In elements. Every parameter, stack of parameters and shard starts on a block and is padded to one with zeros. So a
// kernel treats each element alike on every layout (its vector body and its scalar tail round differently), and the
// gradient's norm is taken over the same blocks. Changing it changes the bits of every clipped run.
inline constexpr int64_t kBlock = kernels::SumOfSquares::kBlock;

// Trainable parameters of one stage, dtype, storage and decay setting, end to end. Each use of a tied one is alone in a
// bucket.
struct Bucket {
  struct Member {
    // Those of its own that lie in that part of the bucket, without padding. The size may be negative.
    Range ElementsIn(Range part) const {
      return {std::max<int64_t>(0, part.start - range.start), std::min(info->local_numel(), part.end - range.start)};
    }

    const ParameterInfo* info;
    Parameter* use;
    // With its padding.
    Range range;
  };

  StoredWeight Weights(Range range) const { return StoredWeight{values, remainders}.Slice(range.start, range.end); }

  // Undefined for a use whose values another bucket of this rank holds.
  at::Tensor values;
  // As in Parameter. Undefined unless `values` holds the bf16 halves of fp32 masters.
  at::Tensor remainders;
  at::Tensor gradients;
  std::vector<Member> members;
  int stage = 0;
  // The first layer that adds to its gradients, which in a backward pass is the last.
  int first_layer = 0;
  // This replica's equal share.
  Range shard;
  // What this replica steps: its shard under ZeRO, and otherwise everything.
  Range stepped;
};

struct BucketOptions {
  // By layer.
  std::vector<int> stages;
  int replica = 0;
  int replicas = 1;
  bool zero = false;
  // With several replicas, a bucket is closed once it has this many.
  int64_t bytes = 0;
  // Of the matmuls. It decides how compact parameters are stored.
  at::ScalarType precision = at::kFloat;
  // Keeps even compact parameters in fp32 if they are trained, as a torch::optim optimizer needs.
  bool whole_masters = false;
};

// The dtype of the parameter's `value`. If that of a trained one is not the declared one, it has a remainder too.
at::ScalarType StoredDtype(const ParameterInfo& info, const BucketOptions& options);

// Allocates this rank's parameters, as zeros, and sets the tensors of all their uses. The buckets are the same on all
// replicas, and come in the order in which a backward pass completes them.
std::vector<Bucket> AllocateParameters(const ParameterTable& table, at::Device device, const BucketOptions& options);

// Makes each use's gradient the grad() of its value, to which autograd then adds in place. A module's zero_grad()
// undoes that.
void AttachGradients(const std::vector<Bucket>& buckets);

// On the CPU, in huge pages where the kernel offers them, since weights are read from end to end many times a step.
at::Tensor FlatZeros(int64_t size, const at::TensorOptions& options);

inline at::Tensor Within(const at::Tensor& flat, Range range) { return flat.slice(0, range.start, range.end); }

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_BUCKETS_H_
