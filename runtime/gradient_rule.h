// Custom gradients from lambdas, which spares each operation LibTorch's heavy autograd headers.
#ifndef SLUICE_RUNTIME_GRADIENT_RULE_H_
#define SLUICE_RUNTIME_GRADIENT_RULE_H_

#include <functional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"

namespace sluice {

struct GradientRule {
  // From the output's gradient, and the input if it was kept, to the input's gradient, which may be undefined. It is
  // not called if no gradient arrives.
  std::function<at::Tensor(const at::Tensor& gradient, const at::Tensor& input)> backward;
  bool keeps_input = false;
  // Leaves whose gradients `backward` takes care of itself. If one requires a gradient, so does the output.
  at::Tensor weight;
  at::Tensor bias;
};

// Returns `forward()`, which runs without autograd, with `rule` as its derivative with respect to `input`.
at::Tensor WithGradientRule(const at::Tensor& input, absl::FunctionRef<at::Tensor()> forward, GradientRule rule);

using Tensors = std::vector<at::Tensor>;

// For an operation with several inputs or outputs, or one that saves more than its input.
struct MultiGradientRule {
  // From the outputs' gradients and what the forward pass saved, to a gradient for each input. Any gradient may be
  // undefined, but it is called only if some output has one.
  std::function<Tensors(const Tensors& gradients, const Tensors& saved)> backward;
  // Whether `backward` adds to the gradients of parameters. The outputs then require a gradient even if no input does.
  bool trains = false;
};

// Returns `forward(saved)`, which runs without autograd, with `rule` as its derivative with respect to `inputs`, of
// which some may be undefined. What `forward` puts in `saved` is freed as soon as `backward` has run.
Tensors WithGradientRule(const Tensors& inputs, absl::FunctionRef<Tensors(Tensors& saved)> forward,
                         MultiGradientRule rule);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_GRADIENT_RULE_H_
