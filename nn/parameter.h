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

// Fills a CPU tensor, drawing only from `generator`, which is keyed by the job's seed and the parameter's name.
using Initializer = std::function<void(at::Tensor& tensor, const at::Generator& generator)>;

Initializer Constant(double value);
Initializer Normal(double deviation);

struct ParameterSpec {
  // Global. Layers that declare the same name share the parameter, wherever they run: that is how weights are tied.
  std::string name;
  std::vector<int64_t> shape;
  // Of tied uses, the first one's counts.
  Initializer initializer = Constant(0);
  at::ScalarType dtype = at::kFloat;
  bool trainable = true;
  // How tensor parallelism spreads it. Unset: each rank of the group has the whole, and must give it the same gradient.
  std::optional<Partition> partition;
  // State that the layer itself changes in place, such as running statistics. It is not trained and cannot be tied.
  // Recompute does not change it twice, and at each step all replicas take the first one's.
  bool buffer = false;
  // Refuses a model in which no other layer declares the name.
  bool must_be_tied = false;
  // Lets the engine hold an fp32 parameter's `value` in the 16 bits that matmuls read. A frozen one is then rounded to
  // bf16 or fp16, as the precision says. In bf16 a trained one keeps its exact fp32 master, and its gradient stays
  // fp32.
  bool compact = false;
  // A layer's parameters with the same stack, unless it is empty, lie end to end in the order of their declarations, so
  // that one matmul can read them all. They must be alike in dtype, trainability and `compact`, and cannot be tied.
  std::string stack;
};

// One layer's use of a parameter. The engine sets the tensors after all layers are built.
struct Parameter {
  // Points `value` at `memory`.
  void Bind(const at::Tensor& memory);
  // Leaves an adopted tensor as it was found.
  void GiveBack();
  // The whole parameter's. It depends on nothing but the declaration and the seed.
  at::Tensor InitialValue(uint64_t seed) const;

  // The value for a matmul in that precision. An fp32 value is cast to it, outside autograd, and any other is not.
  const at::Tensor& ValueIn(at::ScalarType precision) const;

  ParameterSpec spec;
  // The index of that layer in the model.
  int layer = 0;
  // This rank's part, as an autograd leaf. Tied uses on one rank share its memory.
  at::Tensor value;
  // Where this use alone accumulates, and also value.grad(). Undefined unless trainable.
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
