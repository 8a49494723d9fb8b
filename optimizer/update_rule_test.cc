#include "sluice/optimizer/update_rule.h"

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randn.h"
#include "sluice/nn/backend/testing.h"

namespace sluice {
namespace {

using UpdateRuleTest = EveryTargetTest;

INSTANTIATE_TEST_SUITE_P(Targets, UpdateRuleTest, EveryTarget());

// Doubles go through ATen's fused optimizers.
TEST_P(UpdateRuleTest, OnePassMatchesAtenAndZeroesTheGradients) {
  using enum OptimizerOptions::Kind;
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const OptimizerOptions& options :
       {OptimizerOptions{.weight_decay = 0.1}, {.kind = kSgd, .weight_decay = 0.1}, {.kind = kSgd, .momentum = 0.9}}) {
    const at::Tensor start = at::randn({50'000}, generator);
    const struct {
      at::Tensor values;
      at::Tensor gradients;
    } ours{start.clone(), start.clone()}, plain{start.to(at::kDouble), start.to(at::kDouble)};
    const auto rule_for = [&](const auto& side) {
      std::vector<at::Tensor> state(options.StateTensors());
      for (at::Tensor& slot : state) slot = side.values.new_zeros(side.values.sizes());
      return MakeUpdateRule({side.values}, side.gradients, state, options, options.weight_decay);
    };
    const std::array rules = {rule_for(ours), rule_for(plain)};
    for (int step = 0; step < 5; ++step) {
      plain.gradients.copy_(ours.gradients.copy_(at::randn({50'000}, generator)));
      for (const UpdateRule& rule : rules) rule(0.05, plain.values.new_full({}, 3), step + 1);
      EXPECT_TRUE(ours.values.to(at::kDouble).allclose(plain.values, 1e-6, 1e-6));
      EXPECT_FALSE(ours.gradients.any().item<bool>() || plain.gradients.any().item<bool>());
    }
    EXPECT_GT(ours.values.sub(start).abs().mean().item<float>(), 0.01);
  }
}

}  // namespace
}  // namespace sluice
