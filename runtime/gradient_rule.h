// Custom autograd functions written as lambdas, so that an operation need not include LibTorch's heavy autograd
// headers.
#ifndef SLUICE_RUNTIME_GRADIENT_RULE_H_
#define SLUICE_RUNTIME_GRADIENT_RULE_H_

#include <functional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"

namespace sluice {

// The backward pass of an operation with one input and one output.
struct GradientRule {
  // Returns the input's gradient, which may be undefined, given the output's gradient. `input` is defined only if
  // `keeps_input` is set. The function is not called if the output gets no gradient.
  std::function<at::Tensor(const at::Tensor& gradient, const at::Tensor& input)> backward;
  bool keeps_input = false;
  // Leaf tensors whose gradients `backward` accumulates itself. If either requires a gradient, so does the output.
  at::Tensor weight;
  at::Tensor bias;
};

// Returns `forward()`, which runs without autograd, with `rule` as its derivative with respect to `input`.
at::Tensor WithGradientRule(const at::Tensor& input, absl::FunctionRef<at::Tensor()> forward, GradientRule rule);

using Tensors = std::vector<at::Tensor>;

// Like GradientRule, for an operation with several inputs or outputs, or one that saves more than its input.
struct MultiGradientRule {
  // Returns a gradient for each input, given the outputs' gradients and the tensors that the forward pass saved. Any
  // gradient may be undefined, but the function is called only if some output has a gradient.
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
