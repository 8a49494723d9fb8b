#ifndef SLUICE_NN_PARAMETER_H_
#define SLUICE_NN_PARAMETER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Generator.h"
#include "ATen/core/Tensor.h"
#include "sluice/nn/partition.h"

namespace sluice {

// Fills a CPU tensor, drawing only from `generator`, which is keyed by the job's seed and the parameter's name.
using Initializer = std::function<void(at::Tensor& tensor, const at::Generator& generator)>;

Initializer Constant(double value);
Initializer Normal(double deviation);

struct ParameterSpec {
  // Global. Layers that declare the same name share the parameter, wherever they run: that is how weights are tied.
  std::string name;
  std::vector<int64_t> shape;
  // Tied uses must give the same one.
  Initializer initializer = Constant(0);
  at::ScalarType dtype = at::kFloat;
  bool trainable = true;
  // How tensor parallelism spreads it. Unset: each rank of the group has the whole, and must give it the same gradient.
  std::optional<Partition> partition;
};

// One layer's use of a parameter. The engine sets the tensors after all layers are built.
struct Parameter {
  ParameterSpec spec;
  // The index of that layer in the model.
  int layer = 0;
  // This rank's part, as an autograd leaf. Tied uses on one rank share its memory.
  at::Tensor value;
  // Where this use alone accumulates, and also value.grad(). Undefined unless trainable.
  at::Tensor gradient;
};

// The whole parameter's initial value, on the CPU. It depends on nothing but the arguments.
at::Tensor InitialValue(const ParameterSpec& spec, uint64_t seed);

}  // namespace sluice

#endif  // SLUICE_NN_PARAMETER_H_
