#include "sluice/comm/collectives/coalesced.h"

#include "ATen/ops/empty.h"
#include "sluice/base/hash.h"
#include "sluice/base/testing.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/testing/on_ranks.h"
#include "torch/nn/module.h"

namespace sluice {
namespace {

using torch::nn::Module;

// The tensors of GPT-2 at its real size, with its tied head and its masks.
std::shared_ptr<Module> Gpt2() {
  const auto affine = [](Module& parent, const std::string& name, at::IntArrayRef shape) {
    const auto module = parent.register_module(name, std::make_shared<Module>());
    module->register_parameter("weight", at::empty(shape));
    module->register_parameter("bias", at::empty({shape.back()}));
  };
  auto model = std::make_shared<Module>();
  model->register_parameter("lm_head", model->register_parameter("wte", at::empty({50257, 768})));
  model->register_parameter("wpe", at::empty({1024, 768}));
  for (int i = 0; i < 12; ++i) {
    Module& block = *model->register_module(std::to_string(i), std::make_shared<Module>());
    for (const char* name : {"ln_1", "ln_2"}) affine(block, name, {768});
    affine(block, "c_attn", {768, 2304});
    affine(block, "attn_proj", {768, 768});
    affine(block, "c_fc", {768, 3072});
    affine(block, "mlp_proj", {3072, 768});
    block.register_buffer("mask", at::empty({1, 1, 1024, 1024}, at::kBool));
    block.register_buffer("masked_bias", at::empty({}, at::kDouble));
  }
  affine(*model, "ln_f", {768});
  return model;
}

TEST(SyncModuleTest, AWholeGpt2CrossesInAFewBroadcasts) {
  CommProfile profile;
  OnGroup(2,
          [&](Group& group) {
            const at::NoGradGuard no_graph;
            const std::shared_ptr<Module> model = Gpt2();
            auto tensors = model->named_buffers();
            tensors.update(model->named_parameters());
            const auto mark = [](const std::string& name) {
              return name == "lm_head" || name == "wte" || name.ends_with("mask")
                         ? 1
                         : 1 + static_cast<int>(HashText(0, name) % 100'000);
            };
            for (const auto& entry : tensors) entry->fill_(group.rank() == 1 ? mark(entry.key()) : 0);

            ASSERT_OK(SyncModule(group, *model, /*root=*/1));
            for (const auto& entry : tensors)
              EXPECT_TRUE(entry->eq(mark(entry.key())).all().item<bool>()) << entry.key();
            int64_t bytes = 0;
            int64_t calls = 0;
            for (const CommProfile::Row& row : profile.Rows()) {
              EXPECT_LE(row.bytes, int64_t{250} << 20);
              bytes += row.bytes * row.calls;
              calls += row.calls;
            }
            EXPECT_EQ(bytes, int64_t{124'439'808} * 4 + 12 * (1024 * 1024 + 16));
            EXPECT_LE(calls, 3);
          },
          {.profile = &profile});
}

}  // namespace
}  // namespace sluice
