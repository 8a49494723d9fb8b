#include "sluice/comm/gradient_rule.h"

#include <optional>
#include <utility>

#include "torch/csrc/autograd/custom_function.h"

namespace sluice {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct StoredRule : torch::CustomClassHolder {
  explicit StoredRule(GradientRule given) : rule(std::move(given)) {}

  GradientRule rule;
};

struct Call {
  absl::FunctionRef<at::Tensor()> forward;
  GradientRule& rule;
};

struct RuleFunction : torch::autograd::Function<RuleFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& /*weight*/, const std::optional<at::Tensor>& /*bias*/,
                            const Call* call) {
    context->set_materialize_grads(false);
    context->save_for_backward({call->rule.keeps_input ? input : at::Tensor()});
    context->saved_data["rule"] = c10::IValue::make_capsule(c10::make_intrusive<StoredRule>(std::move(call->rule)));
    return call->forward();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(4);
    if (!gradients[0].defined()) return results;
    const auto stored = c10::static_intrusive_pointer_cast<StoredRule>(context->saved_data["rule"].toCapsule());
    results[0] = stored->rule.backward(gradients[0], context->get_saved_variables()[0]);
    return results;
  }
};

std::optional<at::Tensor> IfDefined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace

at::Tensor WithGradientRule(const at::Tensor& input, absl::FunctionRef<at::Tensor()> forward, GradientRule rule) {
  const Call call{forward, rule};
  return RuleFunction::apply(input, IfDefined(rule.weight), IfDefined(rule.bias), &call);
}

}  // namespace sluice
