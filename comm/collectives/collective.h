// Describes an operation that the ranks of a group do together. Group runs it.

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

// Tensors are dense, of one dtype, on the group's device, and of any shape and strides. Autograd sees nothing.
//
// Where a list holds a part for each rank, the parts may differ in shape. A single tensor may stand for such a list: it
// is cut as evenly as can be along its first dimension, the larger parts first. A part that is sent and the place where
// it arrives need only hold the same number of elements. All ranks use the same form.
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

  // Such as "all-reduce (sum)".
  std::string Name() const;

  // Refuses, with kFailedPrecondition, what cannot be right for this rank whatever the others do.
  absl::Status Check(int rank, int ranks, at::Device device) const;

  // What this rank and `peer` must both say, if they are doing the same thing. It must have passed Check().
  std::string Signature(int rank, int ranks, int peer) const;

  Kind kind = Kind::kBarrier;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  Reduction reduction = Reduction::kSum;
  // A broadcast's root, or the other end of a send or a receive, as a rank of the group.
  int peer = 0;
  // Anything else on which the ranks must agree.
  std::string label;
};

// Blocks the host, on a GPU too.
Collective Barrier();
Collective Broadcast(const at::Tensor& tensor, int root);
Collective AllReduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum);
Collective AllReduce(const at::Tensor& input, const at::Tensor& output, Reduction reduction = Reduction::kSum);

// In these two, the lone tensor may be this rank's own part of the others.
Collective AllGather(const at::Tensor& input, std::vector<at::Tensor> outputs);
Collective ReduceScatter(std::vector<at::Tensor> inputs, const at::Tensor& output,
                         Reduction reduction = Reduction::kSum);

// Inputs and outputs must not overlap.
Collective AllToAll(std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs);

// These involve two ranks alone. A send may block until it is received.
Collective Send(const at::Tensor& tensor, int peer);
Collective Receive(const at::Tensor& tensor, int peer);

// The part for each of `ranks`: the list itself, or views of its single tensor.
std::vector<at::Tensor> PartsOf(const std::vector<at::Tensor>& tensors, int ranks);

// Such as "float32[2, 3]", and for a list "float32[2] + [3]".
std::string DescribeTensors(at::TensorList tensors);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COLLECTIVE_H_
