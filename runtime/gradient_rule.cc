#include "sluice/runtime/gradient_rule.h"

#include <algorithm>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "c10/core/GradMode.h"
#include "sluice/runtime/activation_store.h"
#include "torch/csrc/autograd/function.h"
#include "torch/csrc/autograd/functions/utils.h"
#include "torch/csrc/autograd/saved_variable.h"

namespace sluice {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

// A bare autograd node, with edges only to the inputs. A torch::autograd::Function, with an edge to each weight, costs
// more than a small layer's arithmetic.
class RuleNode final : public Node {
 public:
  RuleNode(const Tensors& inputs, const Tensors& saved, decltype(MultiGradientRule::backward) backward)
      : Node(torch::autograd::collect_next_edges(inputs)), backward_(std::move(backward)) {
    if (ActivationStore* const store = ActivationStore::current()) {
      for (const at::Tensor& tensor : saved) kept_.push_back(store->Keep(tensor));
      return;
    }
    saved_.reserve(saved.size());
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return "GradientRule"; }
  void release_variables() override {
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
    for (ActivationStore::Kept& kept : kept_) kept = nullptr;
  }

 private:
  variable_list apply(variable_list&& gradients) override {
    if (std::ranges::none_of(gradients, &at::Tensor::defined)) return variable_list(num_outputs());
    Tensors saved;
    saved.reserve(saved_.size());
    for (const torch::autograd::SavedVariable& variable : saved_) saved.push_back(variable.unpack());
    for (const ActivationStore::Kept& kept : kept_) saved.push_back(kept());
    return backward_(gradients, saved);
  }

  const decltype(MultiGradientRule::backward) backward_;
  // The saved tensors are in one of these.
  std::vector<torch::autograd::SavedVariable> saved_;
  std::vector<ActivationStore::Kept> kept_;
};

// Some LibTorch releases own autograd nodes by intrusive_ptr, and others by shared_ptr.
template <typename Made, typename... Arguments>
auto MakeNode(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Made>) {
    return c10::make_intrusive<Made>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Made>(std::forward<Arguments>(arguments)...);
  }
}

// Detaches `output` if it is shared or a view, so that autograd history is never set on a tensor that someone else
// holds.
void MakeOwn(at::Tensor& output) {
  if (output.use_count() > 1 || output.is_view()) output = output.detach();
}

}  // namespace

at::Tensor WithGradientRule(const at::Tensor& input, absl::FunctionRef<at::Tensor()> forward, GradientRule rule) {
  const bool recorded = torch::autograd::compute_requires_grad(input, rule.weight, rule.bias);
  const c10::NoGradGuard no_graph;
  at::Tensor output = forward();
  MakeOwn(output);
  if (!recorded || !torch::autograd::isDifferentiableType(output.scalar_type())) return output;
  auto backward = [one = std::move(rule.backward)](const Tensors& gradients, const Tensors& saved) {
    return Tensors{one(gradients[0], saved.empty() ? at::Tensor() : saved[0])};
  };
  torch::autograd::set_history(
      output, MakeNode<RuleNode>(Tensors{input}, Tensors(rule.keeps_input ? 1 : 0, input), std::move(backward)));
  return output;
}

Tensors WithGradientRule(const Tensors& inputs, absl::FunctionRef<Tensors(Tensors&)> forward, MultiGradientRule rule) {
  const bool recorded = c10::GradMode::is_enabled() && (rule.trains || torch::autograd::compute_requires_grad(inputs));
  const c10::NoGradGuard no_graph;
  Tensors saved;
  Tensors outputs = forward(saved);
  for (at::Tensor& output : outputs) MakeOwn(output);
  if (recorded) torch::autograd::set_history(outputs, MakeNode<RuleNode>(inputs, saved, std::move(rule.backward)));
  return outputs;
}

}  // namespace sluice
