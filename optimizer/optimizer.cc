#include "sluice/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>

#include "ATen/ops/full.h"

namespace sluice {

Optimizer::Optimizer(const std::vector<Bucket>& buckets, at::Device device, const OptimizerOptions& options)
    : device_(device), options_(options), buckets_(buckets) {
  for (const Bucket& bucket : buckets_) {
    if (bucket.values.defined()) rules_.push_back(MakeUpdateRule(bucket, options));
  }
}

StepResult Optimizer::Step(const StepTotals& totals) {
  StepResult result{.step = steps_ + 1,
                    .loss = totals.loss_sum / totals.weight,
                    .grad_norm = std::sqrt(totals.squared_norm) / std::abs(totals.weight),
                    .lr = options_.LearningRate(steps_)};
  result.skipped = !std::isfinite(result.grad_norm);
  if (!result.skipped) {
    // The margin is that of PyTorch's clip_grad_norm_.
    const double excess = options_.clip_norm == 0 ? 1 : std::max(1.0, (result.grad_norm + 1e-6) / options_.clip_norm);
    const at::Tensor divisor = at::full({}, totals.weight * excess, at::device(device_).dtype(at::kFloat));
    for (const UpdateRule& rule : rules_) rule(result.lr, divisor);
  }
  for (const Bucket& bucket : buckets_) bucket.gradients.zero_();
  ++steps_;
  return result;
}

}  // namespace sluice
