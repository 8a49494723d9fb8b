// Custom gradients from lambdas, which spares each operation LibTorch's heavy autograd headers.
#ifndef SLUICE_COMM_GRADIENT_RULE_H_
#define SLUICE_COMM_GRADIENT_RULE_H_

#include <functional>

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

}  // namespace sluice

#endif  // SLUICE_COMM_GRADIENT_RULE_H_
