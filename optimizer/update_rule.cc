#include "sluice/optimizer/update_rule.h"

#include "ATen/ops/_fused_adamw.h"
#include "ATen/ops/_fused_sgd.h"
#include "sluice/nn/kernels/update.h"
#include "sluice/nn/matmul.h"
#include "sluice/nn/parallel.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {
namespace {

class Rule {
 public:
  Rule(at::Tensor values, at::Tensor gradients, std::vector<at::Tensor> state, OptimizerOptions options, double decay)
      : options_(std::move(options)),
        decay_(decay),
        values_(std::move(values)),
        gradients_(std::move(gradients)),
        state_(std::move(state)) {}

  void operator()(double lr, float divisor, int64_t step) const {
    SuitsKernels(values_) ? StepInOnePass(lr, divisor, step) : StepWithAten(lr, divisor, step);
  }

 private:
  void StepInOnePass(double lr, float divisor, int64_t step) const {
    ParallelFor(values_.numel(), 64 * kBlock, [&](int64_t start, int64_t end) {
      const auto from = [&](const at::Tensor& tensor) { return tensor.mutable_data_ptr<float>() + start; };
      const kernels::Update update{from(values_), from(gradients_), end - start, divisor, lr, decay_};
      if (options_.kind == OptimizerOptions::Kind::kSgd)
        return kernels::Sgd(update, state_.empty() ? nullptr : from(state_[0]), options_.momentum);
      kernels::AdamW(update, from(state_[0]), from(state_[1]), options_.beta1, options_.beta2, options_.eps, step);
    });
  }

  void StepWithAten(double lr, float divisor, int64_t step) const {
    const auto scalar = [&](double value) { return values_.new_full({}, value, values_.options().dtype(at::kFloat)); };
    if (options_.kind == OptimizerOptions::Kind::kSgd) {
      // From zero velocity and without dampening, the first step needs no special case.
      at::_fused_sgd_(values_, gradients_, state_, decay_, options_.momentum, lr, /*dampening=*/0, /*nesterov=*/false,
                      /*maximize=*/false, /*is_first_step=*/false, scalar(divisor));
    } else {
      at::_fused_adamw_(values_, gradients_, state_[0], state_[1], {}, scalar(static_cast<double>(step)), lr,
                        options_.beta1, options_.beta2, decay_, options_.eps, /*amsgrad=*/false,
                        /*maximize=*/false, scalar(divisor));
    }
    gradients_.zero_();
  }

  OptimizerOptions options_;
  double decay_;
  at::Tensor values_;
  at::Tensor gradients_;
  std::vector<at::Tensor> state_;
};

}  // namespace

UpdateRule MakeUpdateRule(at::Tensor values, at::Tensor gradients, std::vector<at::Tensor> state,
                          const OptimizerOptions& options, double weight_decay) {
  return Rule(std::move(values), std::move(gradients), std::move(state), options, weight_decay);
}

}  // namespace sluice
