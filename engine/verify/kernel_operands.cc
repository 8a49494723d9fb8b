#include "sluice/engine/verify/kernel_operands.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "c10/core/GradMode.h"
#include "c10/util/accumulate.h"
#include "sluice/engine/execution/backward.h"

namespace sluice {

Operands::Operands(const CaseSetup& setup)
    : setup_(setup),
      generator_(at::detail::createCPUGenerator(1)),
      context_{.weight_gradients = queue_, .precision = setup.dtype == setup.precision ? setup.precision : at::kFloat} {
}

at::Tensor Operands::Noise(at::IntArrayRef shape, at::ScalarType dtype, double deviation) {
  // Drawing on the CPU takes far longer than any kernel, so a large operand repeats. The period is a prime, which no
  // row's length divides.
  constexpr int64_t kPeriod = 1048573;
  const int64_t size = c10::multiply_integers(shape);
  const at::Tensor drawn =
      at::randn({std::min(size, kPeriod)}, generator_, at::kFloat).mul_(deviation).to(precision()).to(dtype);
  const at::Tensor repeated = drawn.to(device()).expand({size / kPeriod + 1, -1}).flatten();
  return repeated.narrow(0, 0, size).view(shape).clone();
}

at::Tensor Operands::Integers(at::IntArrayRef shape, int64_t limit) {
  return at::randint(limit, shape, generator_, at::kLong);
}

at::Tensor Operands::Input(at::IntArrayRef shape, at::ScalarType dtype, double deviation) {
  return inputs_.emplace_back(Noise(shape, dtype, deviation).requires_grad_());
}

std::vector<const Parameter*> Operands::Weights(at::IntArrayRef rows, at::IntArrayRef row_shape, at::ScalarType dtype) {
  std::vector<int64_t> shape = {c10::sum_integers(rows)};
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  const Tensors values = Noise(shape, dtype, 1 / std::sqrt(c10::multiply_integers(row_shape))).split_with_sizes(rows);
  const Tensors gradients = Noise(shape, wide_dtype(), 0.1).split_with_sizes(rows);
  std::vector<const Parameter*> stack;
  for (size_t i = 0; i < rows.size(); ++i) {
    Parameter& parameter =
        parameters_.emplace_back(ParameterSpec{.shape = values[i].sizes().vec(), .dtype = wide_dtype()});
    parameter.Bind(values[i]);
    parameter.value.mutable_grad() = parameter.gradient = gradients[i].variable_data();
    stack.push_back(&parameter);
  }
  return stack;
}

CaseRun Operands::Differentiate(std::function<Tensors()> forward, Tensors gradients) {
  return [this, forward = std::move(forward), gradients = std::move(gradients)]() mutable {
    const c10::AutoGradMode record(true);
    Tensors results = forward();
    while (gradients.size() < results.size())
      gradients.push_back(Noise(results[gradients.size()].sizes(), results[gradients.size()].scalar_type()));
    RunBackward(results, gradients);
    for (const at::Tensor& input : inputs_) results.push_back(std::exchange(input.mutable_grad(), at::Tensor()));
    for (const Parameter& parameter : parameters_) results.push_back(parameter.gradient);
    return results;
  };
}

}  // namespace sluice
