#include "sluice/comm/gradient_rule.h"

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "c10/core/GradMode.h"
#include "torch/csrc/autograd/function.h"
#include "torch/csrc/autograd/functions/utils.h"
#include "torch/csrc/autograd/saved_variable.h"

namespace sluice {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

// A bare node with one edge. A torch::autograd::Function, with an edge to each weight, costs more than a small layer's
// arithmetic.
class RuleNode final : public Node {
 public:
  RuleNode(const at::Tensor& input, GradientRule rule)
      : Node(torch::autograd::collect_next_edges(input)),
        backward_(std::move(rule.backward)),
        input_(rule.keeps_input ? input : at::Tensor(), /*is_output=*/false) {}

  std::string name() const override { return "GradientRule"; }
  void release_variables() override { input_.reset_data(); }

 private:
  variable_list apply(variable_list&& gradients) override {
    if (!gradients[0].defined()) return {at::Tensor()};
    return {backward_(gradients[0], input_.unpack())};
  }

  const decltype(GradientRule::backward) backward_;
  torch::autograd::SavedVariable input_;
};

// LibTorch's releases differ on how they own a node.
template <typename Made>
auto MakeNode(const at::Tensor& input, GradientRule rule) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Made>) {
    return c10::make_intrusive<Made>(input, std::move(rule));
  } else {
    return std::make_shared<Made>(input, std::move(rule));
  }
}

}  // namespace

at::Tensor WithGradientRule(const at::Tensor& input, absl::FunctionRef<at::Tensor()> forward, GradientRule rule) {
  const bool recorded = torch::autograd::compute_requires_grad(input, rule.weight, rule.bias);
  const c10::NoGradGuard no_graph;
  at::Tensor output = forward();
  // The history must not land on a tensor that someone else holds, or on a view of one.
  if (output.use_count() > 1 || output.is_view()) output = output.detach();
  if (recorded && torch::autograd::isDifferentiableType(output.scalar_type()))
    torch::autograd::set_history(output, MakeNode<RuleNode>(input, std::move(rule)));
  return output;
}

}  // namespace sluice
