#include "sluice/optimizer/update_rule.h"

#include <vector>

#include "ATen/ops/_fused_adamw.h"
#include "ATen/ops/_fused_sgd.h"
#include "ATen/ops/zeros.h"
#include "ATen/ops/zeros_like.h"

namespace sluice {

UpdateRule MakeUpdateRule(const Bucket& bucket, const OptimizerOptions& options) {
  const at::Tensor values = Within(bucket.values, bucket.stepped);
  const at::Tensor gradients = Within(bucket.gradients, bucket.stepped);
  const double decay = bucket.decays ? options.weight_decay : 0;
  if (options.kind == OptimizerOptions::Kind::kSgd) {
    std::vector<at::Tensor> velocity;
    if (options.momentum != 0) velocity.push_back(at::zeros_like(values));
    // From zero velocity and without dampening, the first step needs no special case.
    return [=](double lr, const at::Tensor& divisor) {
      at::_fused_sgd_(values, gradients, velocity, decay, options.momentum, lr, /*dampening=*/0,
                      /*nesterov=*/false, /*maximize=*/false, /*is_first_step=*/false, divisor);
    };
  }
  return [=, mean = at::zeros_like(values), square = at::zeros_like(values),
          steps = at::zeros({}, values.options().dtype(at::kFloat))](double lr, const at::Tensor& divisor) {
    at::_fused_adamw_(values, gradients, mean, square, {}, steps.add_(1), lr, options.beta1, options.beta2, decay,
                      options.eps, /*amsgrad=*/false, /*maximize=*/false, divisor);
  };
}

}  // namespace sluice
