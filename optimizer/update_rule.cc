#include "sluice/optimizer/update_rule.h"

#include <cmath>

#include "ATen/ops/_fused_adamw.h"
#include "ATen/ops/_fused_sgd.h"
#include "sluice/nn/backend/dispatch.h"

namespace sluice {
namespace {

class Rule {
 public:
  Rule(StoredWeight weights, at::Tensor gradients, std::vector<at::Tensor> state, OptimizerOptions options,
       double decay)
      : options_(std::move(options)),
        decay_(decay),
        weights_(std::move(weights)),
        gradients_(std::move(gradients)),
        state_(std::move(state)) {}

  void operator()(double lr, const at::Tensor& divisor, int64_t step) const {
    const kernels::Kernels* backend = gradients_.scalar_type() == at::kFloat ? KernelsFor(gradients_) : nullptr;
    backend != nullptr ? RunKernel(*backend, gradients_, KernelArgs(lr, divisor, step))
                       : StepWithAten(lr, divisor, step);
  }

 private:
  bool is_sgd() const { return options_.kind == OptimizerOptions::Kind::kSgd; }

  kernels::Update KernelArgs(double lr, const at::Tensor& divisor, int64_t step) const {
    const auto slot = [&](size_t i) { return i < state_.size() ? Address<float>(state_[i]) : nullptr; };
    return {.count = gradients_.numel(),
            .values = Address(weights_.value),
            .remainders = static_cast<uint16_t*>(Address(weights_.remainder)),
            .gradients = Address<float>(gradients_),
            .first = slot(0),
            .second = slot(1),
            .divisor = Address<double>(divisor),
            .lr = static_cast<float>(is_sgd() ? lr : lr / (1 - std::pow(options_.beta1, step))),
            .decay = static_cast<float>(is_sgd() ? decay_ : 1 - lr * decay_),
            .momentum = static_cast<float>(options_.momentum),
            .beta2 = static_cast<float>(options_.beta2),
            .one_minus_beta1 = static_cast<float>(1 - options_.beta1),
            .one_minus_beta2 = static_cast<float>(1 - options_.beta2),
            .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options_.beta2, step))),
            .epsilon = static_cast<float>(options_.eps)};
  }

  // The reference implementation, on ATen's fused optimizers.
  void StepWithAten(double lr, const at::Tensor& divisor, int64_t step) const {
    const at::Tensor scale = divisor.to(at::kFloat);
    const at::Tensor skips = divisor.isnan().to(at::kFloat);
    const bool split = weights_.remainder.defined();
    // Master weights that are stored as two 16-bit halves are reassembled in fp32 a chunk at a time.
    const int64_t piece = split ? 1 << 24 : gradients_.numel();
    for (int64_t start = 0; start < gradients_.numel(); start += piece) {
      const StoredWeight stored = weights_.Slice(start, start + piece);
      const at::Tensor gradients = gradients_.slice(0, start, start + piece);
      const at::Tensor values = split ? gradients.new_empty(gradients.sizes()) : stored.value;
      std::vector<at::Tensor> state = state_;
      for (at::Tensor& slot : state) slot = slot.slice(0, start, start + piece);
      if (split) stored.CopyTo(values);
      if (is_sgd()) {
        // From zero velocity and without dampening, the first step needs no special case.
        at::_fused_sgd_(values, gradients, state, decay_, options_.momentum, lr, /*dampening=*/0, /*nesterov=*/false,
                        /*maximize=*/false, /*is_first_step=*/false, scale, skips);
      } else {
        at::_fused_adamw_(values, gradients, state[0], state[1], {}, scale.new_full({}, step), lr, options_.beta1,
                          options_.beta2, decay_, options_.eps, /*amsgrad=*/false, /*maximize=*/false, scale, skips);
      }
      if (split) stored.Set(values);
    }
    gradients_.zero_();
  }

  OptimizerOptions options_;
  double decay_;
  StoredWeight weights_;
  at::Tensor gradients_;
  std::vector<at::Tensor> state_;
};

}  // namespace

UpdateRule MakeUpdateRule(StoredWeight weights, at::Tensor gradients, std::vector<at::Tensor> state,
                          const OptimizerOptions& options, double weight_decay) {
  return Rule(std::move(weights), std::move(gradients), std::move(state), options, weight_decay);
}

}  // namespace sluice
