#include "sluice/nn/master_weights.h"

#include <bit>
#include <cmath>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/tensor.h"
#include "gtest/gtest.h"
#include "sluice/nn/kernels/master.h"

namespace sluice {
namespace {

StoredWeight Split(const at::Tensor& masters) {
  StoredWeight stored{at::empty(masters.sizes(), at::kBFloat16), at::empty(masters.sizes(), at::kShort)};
  stored.Set(masters);
  return stored;
}

TEST(MasterTest, EveryNumberComesBackExactlyAndTheKernelsAgree) {
  // More than one chunk.
  const at::Tensor bits = at::randint(INT32_MIN, INT32_MAX, {1'100'000}, at::detail::createCPUGenerator(1), at::kInt);
  bits.slice(0, 0, 5000).bitwise_and_(~0xffff).bitwise_or_(0x8000);
  const at::Tensor masters = bits.view(at::kFloat);
  const StoredWeight stored = Split(masters);
  const at::Tensor back = at::empty(masters.sizes());
  stored.CopyTo(back);
  EXPECT_TRUE(back.view(at::kInt).eq(bits).logical_or(masters.isnan()).all().item<bool>());
  EXPECT_TRUE(stored.value.isnan().equal(masters.isnan()));
  for (int64_t i = 0; i < bits.numel(); i += 7) {
    const kernels::MasterHalves halves = kernels::SplitMaster(bits.const_data_ptr<int32_t>()[i]);
    ASSERT_EQ(halves.value, static_cast<const uint16_t*>(stored.value.const_data_ptr())[i]);
    ASSERT_EQ(kernels::JoinMaster(halves), std::bit_cast<uint32_t>(back.const_data_ptr<float>()[i]));
  }
}

TEST(MasterTest, TheValueIsTheNearestWithTiesAwayFromZero) {
  const at::Tensor masters = at::tensor({1 + 0x1p-8F, -1 - 0x1p-8F, 1 + 0x1p-9F, 1 + 0x3p-9F, INFINITY});
  EXPECT_TRUE(
      Split(masters).value.to(at::kFloat).equal(at::tensor({1 + 0x1p-7F, -1 - 0x1p-7F, 1.0F, 1 + 0x1p-7F, INFINITY})));
}

}  // namespace
}  // namespace sluice
