#include "sluice/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>

namespace sluice {

Optimizer::Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options)
    : options_(options), buckets_(buckets) {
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
    for (const UpdateRule& rule : rules_) rule(result.lr, static_cast<float>(totals.weight * excess));
  }
  for (const Bucket& bucket : buckets_) {
    // A rule has zeroed what it stepped.
    const Range done = result.skipped || !bucket.values.defined() ? Range() : bucket.stepped;
    for (const Range rest : {Range{0, done.start}, Range{done.end, bucket.gradients.numel()}}) {
      if (rest.size() > 0) Within(bucket.gradients, rest).zero_();
    }
  }
  ++steps_;
  return result;
}

}  // namespace sluice
