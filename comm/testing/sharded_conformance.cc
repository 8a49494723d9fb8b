// Conformance tests for sharded tensors, which run on every back end.
#include "ATen/ops/arange.h"
#include "c10/core/AutogradState.h"
#include "sluice/base/testing.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/sharding/sharded_tensor.h"
#include "sluice/comm/testing/on_ranks.h"

namespace sluice {
namespace {

using testing::HasSubstr;

std::vector<ShardSpec> Specs(int ranks) {
  const int side = ranks == 4 ? 2 : 1;
  return {ShardSpec::Replicated(), ShardSpec::Along(0),      ShardSpec::Along(1),
          ShardSpec::Along(-1),    {{{0, side}, {1, side}}}, {{{-1, side}, {0}}}};
}

// The unsharded test tensor. No dimension divides evenly over several ranks, and some shards are empty.
at::Tensor Whole(const Group& group) {
  return at::arange(5 * 7 * 3, at::device(group.device()).dtype(at::kFloat)).view({5, 7, 3});
}

int64_t BytesOwned(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.storage().nbytes()); }

class ShardedTest : public testing::TestWithParam<int> {};

TEST_P(ShardedTest, AnySpecBecomesAnyOtherWithItsGradient) {
  OnGroup(GetParam(), [](Group& group) {
    const at::Tensor weights = Whole(group).add(1);
    for (const ShardSpec& from : Specs(group.size())) {
      for (const ShardSpec& to : Specs(group.size())) {
        const at::Tensor whole = Whole(group).requires_grad_();
        ASSERT_OK_AND_ASSIGN(const ShardedTensor first, Shard(group, whole, from));
        ASSERT_OK_AND_ASSIGN(ShardedTensor second, Reshard(group, first, to));
        ASSERT_OK_AND_ASSIGN(const ShardedTensor direct, Shard(group, whole, to));
        ExpectSame(second.local, direct.local);
        for (const at::Tensor& local : {first.local, second.local}) EXPECT_EQ(BytesOwned(local), local.nbytes());

        second.local = second.local.square();
        ASSERT_OK_AND_ASSIGN(const at::Tensor gathered, Gather(group, second));
        ExpectSame(gathered, whole.square());
        c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
        gathered.backward(weights);
        ExpectSame(whole.grad(), whole.mul(weights).mul(2));
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, ShardedTest, testing::Values(1, 4));

TEST(ShardedLayoutTest, PartsAreWhereTheSpecSaysAndRowsBecomeColumnsAtOnce) {
  CommProfile profile;
  OnGroup(4,
          [&](Group& group) {
            const int rank = group.rank();
            const at::Tensor whole = Whole(group);
            ASSERT_OK_AND_ASSIGN(const ShardedTensor grid, Shard(group, whole, {{{0, 2}, {-2, 2}}}));
            ExpectSame(grid.local, whole.tensor_split(2, 0)[rank / 2].tensor_split(2, 1)[rank % 2]);
            ASSERT_OK_AND_ASSIGN(const ShardedTensor rows, Shard(group, whole, ShardSpec::Along(0)));
            EXPECT_EQ(BytesOwned(rows.local), (rank == 0 ? 2 : 1) * 7 * 3 * 4);
            EXPECT_THAT(profile.Rows(), testing::IsEmpty());

            ASSERT_OK_AND_ASSIGN(const ShardedTensor columns, Reshard(group, rows, ShardSpec::Along(1)));
            ExpectSame(columns.local, whole.tensor_split(4, 1)[rank]);
            ASSERT_EQ(profile.Rows().size(), 1);
            EXPECT_EQ(profile.Rows()[0].operation, "all-to-all");
            EXPECT_EQ(profile.Rows()[0].calls, 1);

            EXPECT_THAT(FailureOf(Shard(group, whole, ShardSpec::Along(3))), HasSubstr("no dimension 3"));
            EXPECT_THAT(FailureOf(Shard(group, whole, {{{2, 2}, {-1, 2}}})), HasSubstr("cut twice"));
            EXPECT_THAT(FailureOf(Shard(group, whole, {{{0, 3}}})), HasSubstr("3 parts does not fit 4 ranks"));
            EXPECT_THAT(FailureOf(Gather(group, {whole, {5, 7, 3}, ShardSpec::Along(0)})),
                        HasSubstr("not float32[5, 7, 3]"));
          },
          {.profile = &profile});
}

}  // namespace
}  // namespace sluice
