// How a layer declares a parameter or buffer, and the tensors that the engine gives the layer for it.

#ifndef SLUICE_NN_PARAMETER_H_
#define SLUICE_NN_PARAMETER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Generator.h"
#include "ATen/core/Tensor.h"
#include "sluice/comm/sharding/partition.h"

namespace sluice {

// Fills a CPU tensor, drawing only from `generator`, which is seeded from the job's seed and the parameter's name.
using Initializer = std::function<void(at::Tensor& tensor, const at::Generator& generator)>;

Initializer Constant(double value);
Initializer Normal(double deviation);

// One of a layer's `count` experts.
struct ExpertIndex {
  // Returns which of `ranks` expert-parallel ranks holds the expert. They have consecutive experts, as EvenPart() says.
  int Holder(int ranks) const;

  int index = 0;
  int count = 1;
};

struct ParameterSpec {
  // The global name. Layers that declare the same name share the parameter, wherever they run: that is how weights are
  // tied.
  std::string name;
  std::vector<int64_t> shape;
  // For a tied parameter, only the first layer's initializer is used.
  Initializer initializer = Constant(0);
  at::ScalarType dtype = at::kFloat;
  bool trainable = true;
  // How tensor parallelism shards the parameter. If unset, each rank of the tensor-parallel group has the whole
  // parameter, and must give it the same gradient.
  std::optional<Partition> partition;
  // A buffer is state that the layer itself changes in place, such as running statistics. It is not trained and cannot
  // be tied. Activation recomputation does not change it twice, and at each step all data-parallel replicas take the
  // first replica's value.
  bool buffer = false;
  // If true, the model is refused unless another layer declares the same name.
  bool must_be_tied = false;
  // Lets the engine store an fp32 parameter's `value` in the 16 bits that matmuls read. A frozen parameter is then
  // rounded to bf16 or fp16, according to the precision. In bf16 a trained parameter keeps its exact fp32 master
  // weight, and its gradient stays fp32.
  bool compact = false;
  // A layer's parameters with the same non-empty stack name lie end to end in memory, in the order of their
  // declarations, so that one fused matmul can read them all. They must agree in dtype, trainability and `compact`, and
  // cannot be tied.
  std::string stack;
  // The expert that the parameter belongs to. Every rank of LayerContext::expert_group declares all experts, but gets
  // tensors only for those that it holds. Such a parameter cannot be tied, adopted or a buffer.
  std::optional<ExpertIndex> expert;
};

// One layer's use of a parameter. The engine sets the tensors after all layers are built.
struct Parameter {
  // Points `value` at `memory`.
  void Bind(const at::Tensor& memory);
  // Restores an adopted tensor to the memory that it had before LayerBuilder::Adopt().
  void GiveBack();
  // Returns the initial value of the whole, unsharded parameter. It depends only on the declaration and the seed.
  at::Tensor InitialValue(uint64_t seed) const;

  // Returns the value for a matmul in `precision`. An fp32 value is cast to that dtype, outside autograd, and a value
  // of any other dtype is returned as it is.
  const at::Tensor& ValueIn(at::ScalarType precision) const;
  // For an operation that adds to `gradient` itself. As after autograd's own accumulation, the gradient's version then
  // shows that a backward pass has reached it.
  void MarkReached() const;

  ParameterSpec spec;
  // The index in the model of the layer that declared this use.
  int layer = 0;
  // This rank's shard, as an autograd leaf. Tied uses on one rank share its memory.
  at::Tensor value;
  // The gradient of this use alone, which is also value.grad(). Undefined unless the parameter is trainable.
  at::Tensor gradient;
  // What an adopted tensor held at first, until the initial value has been taken from it.
  at::Tensor original;
  // The value cast to bf16 or fp16 by ValueIn(), cached for the current pass.
  mutable at::Tensor rounded;
  // For a compact parameter that is trained in bf16: the int16 that completes each element of `value` to its fp32
  // master. Under ZeRO, only this replica's shard of it is up to date.
  at::Tensor remainder;
};

}  // namespace sluice

#endif  // SLUICE_NN_PARAMETER_H_
