#include "sluice/models/hf/weights.h"

#include "ATen/ops/zeros.h"
#include "sluice/base/host.h"
#include "sluice/base/testing.h"
#include "sluice/checkpoint/safetensors.h"

namespace sluice {
namespace {

TEST(HfWeightsTest, TheFingerprintLeavesTheFileOutOfResidentMemory) {
  constexpr int64_t kTensors = 512;
  constexpr int64_t kBytesEach = 64 << 10;
  std::vector<TensorInfo> tensors;
  tensors.reserve(kTensors);
  for (int i = 0; i < kTensors; ++i) tensors.push_back({std::to_string(i), at::kByte, {kBytesEach}});
  ASSERT_OK(WriteSafetensors(TestFolder() / "model.safetensors", tensors,
                             [](const TensorInfo& info) { return at::zeros(info.shape, info.dtype); }));
  ASSERT_OK_AND_ASSIGN(const HfWeights weights, HfWeights::Open(TestFolder(), ""));
  const int64_t before = ResidentBytes();
  EXPECT_NE(weights.Fingerprint(), 0);
  EXPECT_LT(ResidentBytes() - before, kTensors * kBytesEach / 8);
}

}  // namespace
}  // namespace sluice
