// Allocates a rank's parameters and gradients in flat buffers (buckets), which are the unit of the gradient all-reduce.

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

// The block size, in elements. Every parameter, stack of parameters and ZeRO shard starts on a block boundary and is
// padded with zeros to the next. So a kernel treats each element alike on every layout (its vector body and its scalar
// tail round differently), and the gradient norm is taken over the same blocks. Changing the size changes the bits of
// every run that clips gradients.
inline constexpr int64_t kBlock = kernels::SumOfSquares::kBlock;

// Trainable parameters with the same stage, dtype, stored dtype and default weight decay, laid end to end. Each use of
// a tied parameter has a bucket of its own.
struct Bucket {
  struct Member {
    // The parameter's elements that lie in the range `part` of the bucket, counted from the parameter's start and
    // without padding. If there are none, the size may be negative.
    Range ElementsIn(Range part) const {
      return {std::max<int64_t>(0, part.start - range.start), std::min(info->local_numel(), part.end - range.start)};
    }

    const ParameterInfo* info;
    Parameter* use;
    // The parameter's position in the bucket, including its padding.
    Range range;
  };

  StoredWeight Weights(Range range) const { return StoredWeight{values, remainders}.Slice(range.start, range.end); }

  // The weights. Undefined for a use of a tied parameter whose values another bucket of this rank holds.
  at::Tensor values;
  // The low 16 bits of the fp32 master weights (see nn/kernels/master.h). Undefined unless `values` holds their bf16
  // halves.
  at::Tensor remainders;
  at::Tensor gradients;
  std::vector<Member> members;
  int stage = 0;
  // The lowest layer that adds to the bucket's gradients. The bucket is complete after that layer's backward pass.
  int first_layer = 0;
  // This data-parallel replica's equal shard of the bucket.
  Range shard;
  // The range that this replica's optimizer updates: `shard` under ZeRO, and otherwise the whole bucket.
  Range stepped;
  // Whether `remainders` and the optimizer's state are in pinned host memory.
  bool offloaded = false;
  // Whether the members have a ParameterInfo::expert_rank. The replicas are then those that hold the same experts.
  bool of_experts = false;
};

struct BucketOptions {
  // The stage of each layer.
  std::vector<int> stages;
  int replica = 0;
  int replicas = 1;
  bool zero = false;
  // The bucket size. With several data-parallel replicas, a bucket is closed once its gradients take this many bytes.
  int64_t bytes = 0;
  // The dtype of the matmuls, which decides how parameters with ParameterSpec::compact are stored.
  at::ScalarType precision = at::kFloat;
  // Stores trainable parameters in fp32 even if they are `compact`, as a torch::optim optimizer needs.
  bool fp32_weights = false;
  // Optimizer offload, which needs a GPU.
  bool offload = false;
  // The expert-parallel degree.
  int expert = 1;
};

// The dtype in which Parameter::value is stored. A trainable parameter that is not stored in its declared dtype also
// has a Parameter::remainder.
at::ScalarType StoredDtype(const ParameterInfo& info, const BucketOptions& options);

// Allocates this rank's parameters, as zeros, and sets the tensors of all their uses. The buckets are the same on all
// replicas that hold the same experts, and come in the order in which a backward pass completes them.
std::vector<Bucket> AllocateParameters(const ParameterTable& table, at::Device device, const BucketOptions& options);

// Sets the grad() of each parameter's value to its gradient in the bucket, so that autograd accumulates there in place.
// A module's zero_grad() detaches the gradients again.
void AttachGradients(const std::vector<Bucket>& buckets);

// Allocates a 1-D tensor of zeros. On the CPU it uses huge pages where the operating system offers them, since weights
// are read from end to end many times a step.
at::Tensor FlatZeros(int64_t size, const at::TensorOptions& options);

// Like FlatZeros(), for a remainder or for optimizer state, which is on the host if the bucket is offloaded.
at::Tensor StateZeros(const Bucket& bucket, int64_t size, at::ScalarType dtype);

inline at::Tensor Within(const at::Tensor& flat, Range range) { return flat.slice(0, range.start, range.end); }

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_BUCKETS_H_
