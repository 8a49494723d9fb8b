// Describes a collective operation, such as an all-reduce, as data. Group runs it.

#ifndef SLUICE_COMM_COLLECTIVES_COLLECTIVE_H_
#define SLUICE_COMM_COLLECTIVES_COLLECTIVE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"

namespace sluice {

// The mean of integers is rounded towards zero. On bool, sum and max are "or", min is "and", and mean is refused.
enum class Reduction : uint8_t { kSum, kMean, kMin, kMax };

// One collective operation and its tensors. The tensors are dense, of one dtype, on the group's device, and of any
// shape and strides. Autograd does not record the operation.
//
// Where a list holds a shard for each rank, the shards may differ in shape. A single tensor may stand for such a list:
// it is split as evenly as possible along its first dimension, with the larger shards first. A shard that is sent and
// the tensor that receives it need only have the same number of elements. All ranks must use the same form, either a
// list or a single tensor.
struct Collective {
  enum class Kind : uint8_t {
    kBarrier,
    kBroadcast,
    kAllReduce,
    kAllGather,
    kReduceScatter,
    kAllToAll,
    kSend,
    kReceive
  };

  // Returns the operation's name for messages, such as "all-reduce (sum)".
  std::string Name() const;

  // Validates the operation on this rank alone. Returns kFailedPrecondition for what is wrong whatever the other ranks
  // do.
  absl::Status Check(int rank, int ranks, at::Device device) const;

  // Returns a description that is equal on this rank and on `peer` if their operations match. The operation must have
  // passed Check().
  std::string Signature(int rank, int ranks, int peer) const;

  Kind kind = Kind::kBarrier;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  Reduction reduction = Reduction::kSum;
  // A broadcast's root, or the other end of a send or a receive, as a rank of the group.
  int peer = 0;
  // Free text that is added to Signature(), for anything else on which the ranks must agree.
  std::string label;
};

// Waiting for a barrier blocks the host, even on a GPU.
Collective Barrier();
Collective Broadcast(const at::Tensor& tensor, int root);
Collective AllReduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum);
Collective AllReduce(const at::Tensor& input, const at::Tensor& output, Reduction reduction = Reduction::kSum);

// AllGather() and ReduceScatter() can work in place: `input` may be this rank's own shard of `outputs`, and `output`
// may be this rank's own shard of `inputs`.
Collective AllGather(const at::Tensor& input, std::vector<at::Tensor> outputs);
Collective ReduceScatter(std::vector<at::Tensor> inputs, const at::Tensor& output,
                         Reduction reduction = Reduction::kSum);

// Inputs and outputs must not overlap.
Collective AllToAll(std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs);

// Point-to-point operations, which involve only two ranks. A send may block until it is received.
Collective Send(const at::Tensor& tensor, int peer);
Collective Receive(const at::Tensor& tensor, int peer);

// Returns one shard for each rank: the list itself, or views that split its single tensor.
std::vector<at::Tensor> PartsOf(const std::vector<at::Tensor>& tensors, int ranks);

// Formats dtype and shapes for messages, such as "float32[2, 3]", or "float32[2] + [3]" for a list.
std::string DescribeTensors(at::TensorList tensors);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COLLECTIVE_H_
