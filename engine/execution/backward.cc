#include "sluice/engine/execution/backward.h"

#include <queue>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "c10/core/AutogradState.h"
#include "c10/core/GradMode.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/csrc/autograd/engine.h"
#include "torch/csrc/autograd/input_buffer.h"
#include "torch/version.h"

namespace sluice {
namespace {

namespace autograd = torch::autograd;
using autograd::Node;

// Walk relies on LibTorch's internals, so any other release than those that the tests run on gets LibTorch's own
// engine.
constexpr bool kTestedLibTorch = TORCH_VERSION_MAJOR == 2 && (TORCH_VERSION_MINOR == 11 || TORCH_VERSION_MINOR == 14);

// Whether the node can run without LibTorch's autograd engine: it has no stream, no hook, and no user code that may
// call that engine.
bool IsPlain(Node& node) {
  if (!node.device().is_cpu() || !node.pre_hooks().empty() || !node.tensor_pre_hooks().empty() ||
      !node.retains_grad_hooks().empty() || !node.post_hooks().empty() || node.tensor_post_acc_grad_hooks() != nullptr)
    return false;
  // The derivatives of LibTorch's own operations have nothing in common but their namespace.
  const std::string_view type = typeid(node).name();
  return type.starts_with("N5torch8autograd9generated") || type == "N5torch8autograd14AccumulateGradE" ||
         node.name() == "GradientRule";
}

// Calls the nodes in the order of LibTorch's autograd engine, and adds gradients as that engine does. The engine saves
// and restores all of the thread's state around each node, which costs more than a small layer's arithmetic.
class Walk {
 public:
  // Counts each node's dependencies. Returns false if the graph needs LibTorch's engine.
  bool Survey(const autograd::edge_list& roots) {
    for (std::vector lists = {&roots}; !lists.empty();) {
      const autograd::edge_list& edges = *lists.back();
      lists.pop_back();
      for (const autograd::Edge& edge : edges) {
        if (!edge.is_valid() || waiting_[edge.function.get()].missing++ > 0) continue;
        if (!IsPlain(*edge.function)) return false;
        lists.push_back(&edge.function->next_edges());
      }
    }
    return true;
  }

  void Run(const autograd::edge_list& roots, autograd::variable_list gradients) {
    const c10::NoGradGuard no_graph;
    Deliver(nullptr, roots, std::move(gradients));
    while (!ready_.empty()) {
      Node* const node = ready_.top().second;
      ready_.pop();
      node->will_release_variables();
      autograd::variable_list results = (*node)(autograd::variable_list(std::move(waiting_.at(node).gradients)));
      node->release_variables();
      Deliver(node, node->next_edges(), std::move(results));
    }
  }

 private:
  struct Waiting {
    int missing = 0;
    autograd::variable_list gradients;
  };

  void Deliver(const Node* from, const autograd::edge_list& edges, autograd::variable_list gradients) {
    // This also undoes broadcasts and type promotion.
    autograd::validate_outputs(edges, gradients, [from](const std::string& message) {
      return from == nullptr ? message : "Function " + from->name() + " returned an " + message;
    });
    for (size_t i = 0; i < edges.size(); ++i) {
      Node* const to = edges[i].function.get();
      if (to == nullptr) continue;
      Waiting& waiting = waiting_.at(to);
      waiting.gradients.resize(to->num_inputs());
      Add(waiting.gradients.at(edges[i].input_nr), std::move(gradients[i]), to);
      if (--waiting.missing == 0) ready_.emplace(to->sequence_nr(), to);
    }
  }

  static void Add(at::Tensor& sum, at::Tensor term, Node* to) {
    if (!sum.defined()) {
      sum = std::move(term);
      return;
    }
    autograd::InputBuffer buffer(1);
    buffer.buffer[0] = std::move(sum);
    buffer.add(0, std::move(term), std::nullopt, std::nullopt, to);
    sum = std::move(buffer.buffer[0]);
  }

  absl::flat_hash_map<Node*, Waiting> waiting_;
  // The nodes that have all their gradients, the most recently created first.
  std::priority_queue<std::pair<uint64_t, Node*>> ready_;
};

}  // namespace

void RunBackward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients) {
  autograd::edge_list edges;
  edges.reserve(roots.size());
  for (const at::Tensor& root : roots) edges.push_back(autograd::impl::gradient_edge(root));
  if (Walk walk; kTestedLibTorch && !autograd::AnomalyMode::is_enabled() && walk.Survey(edges))
    return walk.Run(edges, gradients);

  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  };
  state.set_multithreading_enabled(false);
  autograd::backward(roots, gradients);
}

}  // namespace sluice
