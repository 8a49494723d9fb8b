#include "sluice/engine/execution/backward.h"

#include <functional>
#include <random>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/randn.h"
#include "gtest/gtest.h"
#include "sluice/runtime/gradient_rule.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/csrc/autograd/graph_task.h"

namespace sluice {
namespace {

using Tensors = std::vector<at::Tensor>;
using Backward = std::function<void(const Tensors&, const Tensors&)>;

// The identity, which notes whether LibTorch's engine is what calls it.
at::Tensor Watched(const at::Tensor& input, bool& by_engine) {
  return WithGradientRule(input, [&] { return input.detach(); },
                          {.backward = [&by_engine](const at::Tensor& gradient, const at::Tensor&) {
                            by_engine = torch::autograd::get_current_graph_task_id() >= 0;
                            return gradient;
                          }});
}

// The leaves' gradients in a random graph with shared values, broadcasts, promotion, views and unused results.
Tensors GradientsOf(uint32_t seed, const Backward& backward, bool& by_engine) {
  std::mt19937 dice(seed);
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const auto draw = [&](at::IntArrayRef shape) { return at::randn(shape, generator); };
  Tensors leaves = {draw({6, 6}), draw({6, 6}), draw({6}), draw({6, 6}).to(at::kDouble), draw({6, 6})};
  for (const at::Tensor& leaf : leaves) leaf.requires_grad_();
  Tensors values = {leaves[0], leaves[1]};
  const auto any = [&] { return values[dice() % values.size()]; };
  const std::vector<std::function<at::Tensor()>> operations = {
      [&] { return any().add(any()); },
      [&] { return any().mul(any()).tanh(); },
      [&] { return any().t(); },
      [&] { return any().sub(leaves[2]); },
      [&] { return any().mul(leaves[3]).to(at::kFloat); },
      [&] { return any().mm(any()).softmax(0); },
      [&] { return any().unbind(1)[dice() % 6].expand({6, 6}); },
      [&] { return any().detach().add(any()); }};
  for (int i = 0; i < 30; ++i) values.push_back(operations[dice() % operations.size()]());
  // A root may be a leaf, lie below another, or come twice.
  backward({Watched(values.back(), by_engine), any(), any()}, {draw({6, 6}), draw({6, 6}), draw({6, 6})});
  for (at::Tensor& leaf : leaves) leaf = leaf.grad();
  return leaves;
}

TEST(RunBackward, GivesTheEnginesBitsWithoutIt) {
  const Backward engine = [](const Tensors& roots, const Tensors& given) { torch::autograd::backward(roots, given); };
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    bool by_engine = false;
    const Tensors expected = GradientsOf(seed, engine, by_engine);
    ASSERT_TRUE(by_engine);
    const Tensors actual = GradientsOf(seed, RunBackward, by_engine);
    ASSERT_FALSE(by_engine);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(actual[i].defined(), expected[i].defined());
      ASSERT_TRUE(!expected[i].defined() || actual[i].equal(expected[i]));
    }
  }
}

TEST(RunBackward, LeavesHooksToTheEngine) {
  for (const bool on_leaf : {false, true}) {
    const at::Tensor leaf = at::ones({2}).requires_grad_();
    const at::Tensor middle = leaf.mul(3);
    (on_leaf ? leaf : middle).register_hook([](const at::Tensor& gradient) { return gradient.mul(2); });
    bool by_engine = false;
    RunBackward({Watched(middle, by_engine)}, {at::ones({2})});
    EXPECT_TRUE(by_engine);
    EXPECT_TRUE(leaf.grad().equal(at::ones({2}).mul(6)));
  }
}

TEST(RunBackward, FreesWhatWasSavedAndRefusesWhatIsWrong) {
  const at::Tensor leaf = at::ones({2}).requires_grad_();
  const at::Tensor root = leaf.mul(2).sin();
  EXPECT_THROW(RunBackward({root}, {at::ones({3})}), c10::Error);
  RunBackward({root}, {at::ones({2})});
  EXPECT_THROW(RunBackward({root}, {at::ones({2})}), c10::Error);
  const at::Tensor changed = leaf.exp();
  EXPECT_THROW(RunBackward({changed.add_(1)}, {at::ones({2})}), c10::Error);
}

}  // namespace
}  // namespace sluice
