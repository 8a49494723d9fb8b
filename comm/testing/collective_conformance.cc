// Conformance tests for the collectives, which run on every back end.
#include <numeric>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/stack.h"
#include "sluice/base/testing.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/testing/on_ranks.h"

namespace sluice {
namespace {

using testing::HasSubstr;
using Shape = std::vector<int64_t>;

constexpr std::array kDtypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
                                at::kInt,  at::kLong,     at::kByte,  at::kBool};
constexpr std::array kReductions = {Reduction::kSum, Reduction::kMean, Reduction::kMin, Reduction::kMax};

// Returns a rank's test data, on the CPU. The values are multiples of 12 below 64, so that in every dtype their sums
// and means over up to 4 ranks are exact.
at::Tensor Pattern(const Shape& shape, at::ScalarType dtype, int rank) {
  const at::Tensor ramp = at::arange(c10::multiply_integers(shape)).mul(rank + 1).add(rank).remainder(7).remainder(5);
  return (dtype == at::kBool ? ramp.ge(2) : ramp.mul(12).to(dtype)).view(shape);
}

at::Tensor Reduced(const Shape& shape, at::ScalarType dtype, int ranks, Reduction reduction) {
  std::vector<at::Tensor> terms(ranks);
  for (int rank = 0; rank < ranks; ++rank) terms[rank] = Pattern(shape, dtype, rank).to(at::kDouble);
  const at::Tensor all = at::stack(terms);
  if (reduction == Reduction::kMin || reduction == Reduction::kMax)
    return (reduction == Reduction::kMin ? all.amin(0) : all.amax(0)).to(dtype);
  return all.sum(0).div(reduction == Reduction::kMean ? ranks : 1).to(dtype);
}

// Runs and checks every collective once, for one shape and dtype.
class Round {
 public:
  Round(Group& group, Shape shape, at::ScalarType dtype, bool strided, bool started)
      : group_(group), shape_(std::move(shape)), dtype_(dtype), strided_(strided), started_(started) {}

  void Run(Reduction reduction) {
    SCOPED_TRACE(absl::StrCat(DescribeTensors(Own()), strided_ ? " strided" : "", started_ ? " started" : ""));
    Moves();
    if (dtype_ != at::kBool || reduction != Reduction::kMean) Reductions(reduction);
    for (; !work_.empty(); work_.pop_back()) EXPECT_OK(work_.back()());
    ASSERT_OK(group_.communicator().Synchronize());
    for (const auto& [name, actual, expected] : results_) {
      SCOPED_TRACE(name);
      ExpectSame(actual.cpu(), expected);
    }
  }

 private:
  at::Tensor Own() const { return Pattern(shape_, dtype_, group_.rank()); }

  at::Tensor Place(const at::Tensor& values) const {
    const at::Tensor copy = values.to(at::device(group_.device()), /*non_blocking=*/false, /*copy=*/true);
    return strided_ ? at::stack({copy, copy}, -1).select(-1, 1) : copy;
  }

  // Returns an output tensor that differs from `expected` until the operation fills it.
  at::Tensor Output(const std::string& name, const at::Tensor& expected) {
    return std::get<1>(results_.emplace_back(name, Place(expected.eq(0).to(dtype_)), expected));
  }

  void Do(const Collective& operation) {
    if (!started_) return [&] { EXPECT_OK(group_.Run(operation)); }();
    ASSERT_OK_AND_ASSIGN(work_.emplace_back(), group_.Start(operation));
  }

  void Moves() {
    const int rank = group_.rank();
    const int ranks = group_.size();
    const int root = static_cast<int>(dtype_) % ranks;
    Do(Barrier());
    Do(Broadcast(rank == root ? Place(Own()) : Output("broadcast", Pattern(shape_, dtype_, root)), root));

    std::vector<at::Tensor> all;
    std::vector<at::Tensor> gathered;
    std::vector<at::Tensor> out;
    std::vector<at::Tensor> in;
    for (int peer = 0; peer < ranks; ++peer) {
      all.push_back(Pattern(shape_, dtype_, peer));
      // The shards of a list may differ in size.
      gathered.push_back(Output("all-gather into a list", all.back().slice(0, peer)));
      out.push_back(Place(Own().tensor_split(ranks)[peer]));
      in.push_back(Output("all-to-all of lists", all.back().tensor_split(ranks)[rank]));
    }
    Do(AllGather(Place(Own().slice(0, rank)), gathered));
    Do(AllGather(Place(Own()), {Output("all-gather", at::cat(all))}));
    Do(AllToAll(out, in));
    for (int peer = 0; peer < ranks; ++peer) in[peer] = Pattern(shape_, dtype_, peer).tensor_split(ranks)[rank];
    Do(AllToAll({Place(Own())}, {Output("all-to-all", at::cat(in))}));

    if (rank > 0) Do(Receive(Output("receive", all[rank - 1]), rank - 1));
    if (rank + 1 < ranks) Do(Send(Place(Own()), rank + 1));
  }

  void Reductions(Reduction reduction) {
    const at::Tensor expected = Reduced(shape_, dtype_, group_.size(), reduction);
    const at::Tensor part = expected.tensor_split(group_.size())[group_.rank()];
    Do(AllReduce(Place(Own()), Output("all-reduce", expected), reduction));
    Do(AllReduce(Output("all-reduce in place", expected).copy_(Own()), reduction));
    Do(ReduceScatter({Place(Own())}, Output("reduce-scatter", part), reduction));
    const std::vector<at::Tensor> parts = Place(Own()).tensor_split(group_.size());
    results_.emplace_back("reduce-scatter of a list in place", parts[group_.rank()], part);
    Do(ReduceScatter(parts, parts[group_.rank()], reduction));
  }

  Group& group_;
  const Shape shape_;
  const at::ScalarType dtype_;
  const bool strided_;
  const bool started_;
  std::vector<Work> work_;
  std::vector<std::tuple<std::string, at::Tensor, at::Tensor>> results_;
};

class CollectiveTest : public testing::TestWithParam<int> {};

TEST_P(CollectiveTest, EveryOperationOnEveryDtypeAndShape) {
  OnGroup(GetParam(), [](Group& group) {
    int turn = 0;
    for (const at::ScalarType dtype : kDtypes) {
      // Each dtype is tested with every reduction, on a shape that splits evenly and on one that does not.
      for (const Reduction reduction : kReductions) {
        for (const Shape& shape : {Shape{12, 3}, Shape{7, 5}}) {
          ++turn;
          Round(group, shape, dtype, /*strided=*/turn % 3 == 0, /*started=*/turn % 5 < 2).Run(reduction);
        }
      }
      Round(group, {0, 3}, dtype, false, turn % 3 == 0).Run(Reduction::kSum);
      Round(group, {1}, dtype, false, turn % 3 == 1).Run(Reduction::kMax);
      ASSERT_FALSE(testing::Test::HasFailure());
    }
    // This tensor is larger than the chunks in which the CPU reduces.
    Round(group, {1'100'003}, at::kFloat, false, true).Run(Reduction::kSum);
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, CollectiveTest, testing::Values(1, 2, 3, 4));

TEST(GroupTest, SubgroupsOverlapNestAndKeepTheirOrder) {
  OnGroup(4, [](Group& world) {
    std::vector<std::unique_ptr<Group>> groups;
    for (const std::vector<int>& ranks : std::vector<std::vector<int>>{{3, 0, 2}, {0, 1}, {0, 1}, {1}}) {
      const auto own = std::ranges::find(ranks, world.rank());
      if (own == ranks.end()) continue;
      ASSERT_OK_AND_ASSIGN(groups.emplace_back(), world.Subgroup(ranks));
      EXPECT_EQ(groups.back()->rank(), own - ranks.begin());
      EXPECT_EQ(groups.back()->communicator().membership().ranks, ranks);
    }
    if (world.rank() >= 2) {
      ASSERT_OK_AND_ASSIGN(auto inner, groups[0]->Subgroup({2, 0}));
      EXPECT_THAT(inner->communicator().membership().ranks, testing::ElementsAre(2, 3));
      groups.push_back(std::move(inner));
    }
    // All the groups' all-reduces are in flight at once, and none may take another's data.
    std::vector<std::pair<Work, at::Tensor>> sums;
    for (const auto& group : groups) {
      const at::Tensor sum = at::arange(3, at::device(world.device())).add(int64_t{1} << world.rank());
      ASSERT_OK_AND_ASSIGN(const Work work, group->Start(AllReduce(sum)));
      sums.emplace_back(work, sum);
    }
    for (size_t i = 0; i < groups.size(); ++i) {
      int64_t members = 0;
      for (const int rank : groups[i]->communicator().membership().ranks) members += 1 << rank;
      ASSERT_OK(sums[i].first());
      ExpectSame(sums[i].second.cpu(), at::arange(3).mul(groups[i]->size()).add(members));
      Round(*groups[i], {6, 2}, at::kFloat, false, false).Run(Reduction::kSum);
      ASSERT_OK_AND_ASSIGN(const std::vector<Value> ranks,
                           AllGatherValues(groups[i]->communicator(), "ranks", world.rank()));
      EXPECT_THAT(ranks, testing::ElementsAreArray(groups[i]->communicator().membership().ranks));
    }
    EXPECT_OK(world.Run(Barrier()));
  });
}

TEST(GroupTest, SumsAreTheSameBitsOnAllRanksAndInRankOrderIfAsked) {
  OnGroup(4, [](Group& native) {
    ASSERT_OK_AND_ASSIGN(const auto ordered,
                         Group::Open(native.communicator().session(), native.device(), {.deterministic = true}));
    const auto noise = [](int rank) { return at::randn({40'001}, at::detail::createCPUGenerator(rank)); };
    const at::Tensor in_order = noise(0).add(noise(1)).add(noise(2)).add(noise(3));
    for (const int64_t size : {5, 1000, 40'001}) {
      for (Group* group : {&native, ordered.get()}) {
        const at::Tensor sum = noise(native.rank()).slice(0, 0, size).to(native.device());
        ASSERT_OK(group->Run(AllReduce(sum)));
        const at::Tensor first = sum.clone();
        ASSERT_OK(group->Run(Broadcast(first, 0)));
        ExpectSame(sum, first);
        EXPECT_TRUE(sum.cpu().allclose(in_order.slice(0, 0, size), 1e-5, 1e-5));
        if (group != &native || sum.is_cpu()) ExpectSame(sum.cpu(), in_order.slice(0, 0, size));
      }
    }
    EXPECT_OK(native.Run(Barrier()));
  });
}

TEST(GroupTest, AStartedOperationGoesOnWhileItsRankIsElsewhere) {
  OnGroup(2, [](Group& group) {
    Session& session = group.communicator().session();
    const at::Tensor sum = Pattern({1 << 20}, at::kFloat, group.rank()).to(group.device());
    ASSERT_OK(group.Run(AllReduce(sum.clone())));
    if (group.rank() == 0) {
      ASSERT_OK_AND_ASSIGN(const Work work, group.Start(AllReduce(sum)));
      ASSERT_OK(session.AllGather(""));
      ASSERT_OK(session.AllGather(""));
      ASSERT_OK(work());
    } else {
      // The two barriers show that rank 0's Start() does not wait for this rank, and that the all-reduce completes
      // before rank 0 waits for it.
      ASSERT_OK(session.AllGather(""));
      ASSERT_OK(group.Run(AllReduce(sum)));
      ASSERT_OK(group.communicator().Synchronize());
      ASSERT_OK(session.AllGather(""));
    }
    ExpectSame(sum.cpu(), Reduced({1 << 20}, at::kFloat, 2, Reduction::kSum));
  });
}

TEST(GroupTest, ClosingAGroupLosesNothingThatWasIssued) {
  OnGroup(2, [](Group& world) {
    ASSERT_OK_AND_ASSIGN(auto group, world.Subgroup({0, 1}));
    const at::Tensor sum = Pattern({1 << 20}, at::kFloat, world.rank()).to(world.device());
    ASSERT_OK(group->Start(AllReduce(sum)));
    group.reset();
    ExpectSame(sum.cpu(), Reduced({1 << 20}, at::kFloat, 2, Reduction::kSum));
  });
}

TEST(GroupTest, NoRankPassesABarrierBeforeTheLastArrives) {
  OnGroup(3, [](Group& group) {
    if (group.rank() == 2) {
      absl::SleepFor(absl::Milliseconds(200));
      WriteTestFile("arrived", "");
    }
    ASSERT_OK(group.Run(Barrier()));
    EXPECT_TRUE(exists(TestFolder() / "arrived"));
  });
}

TEST(GroupTest, RanksThatDisagreeAreShownBothSides) {
  OnGroup(2,
          [](Group& group) {
            const auto tensor = [&](const Shape& shape, at::ScalarType dtype = at::kFloat) {
              return Pattern(shape, dtype, 0).to(group.device());
            };
            const auto expect = [&](const Collective& first, const Collective& second, const std::string& first_text,
                                    const std::string& second_text) {
              EXPECT_THAT(FailureOf(group.Run(group.rank() == 0 ? first : second)),
                          testing::AllOf(HasSubstr("rank 0 has \"" + first_text + "\""),
                                         HasSubstr("rank 1 has \"" + second_text + "\"")));
            };
            expect(AllReduce(tensor({2, 3})), Barrier(), "all-reduce (sum) of float32[2, 3]", "barrier");
            expect(AllReduce(tensor({2, 3})), AllReduce(tensor({3, 2})), "all-reduce (sum) of float32[2, 3]",
                   "all-reduce (sum) of float32[3, 2]");
            expect(AllReduce(tensor({0})), AllReduce(tensor({0}), Reduction::kMax), "all-reduce (sum) of float32[0]",
                   "all-reduce (max) of float32[0]");
            expect(Broadcast(tensor({4}), 0), Broadcast(tensor({4}, at::kInt), 0), "broadcast of float32[4] from 0",
                   "broadcast of int32[4] from 0");
            expect(Send(tensor({4}), 1), Send(tensor({4}), 0), "transfer of float32[4] from 0 to 1",
                   "transfer of float32[4] from 1 to 0");
            expect(AllToAll({tensor({4})}, {tensor({4})}), AllToAll({tensor({6})}, {tensor({6})}),
                   "all-to-all of float32[2] from 0 to 1 and float32[2] from 1 to 0",
                   "all-to-all of float32[3] from 0 to 1 and float32[3] from 1 to 0");
            // The mismatches were caught before any data moved, so the group is still usable.
            Round(group, {4}, at::kFloat, false, false).Run(Reduction::kSum);
          },
          {.check = true});
}

TEST(GroupTest, MisuseIsRefusedBeforeAnythingIsSent) {
  OnGroup(2, [](Group& group) {
    const at::Tensor four = Pattern({4}, at::kFloat, 0).to(group.device());
    EXPECT_THAT(FailureOf(group.Run(Broadcast(four, 2))), HasSubstr("has no peer 2"));
    EXPECT_THAT(FailureOf(group.Run(Send(four, group.rank()))), HasSubstr("has no peer"));
    EXPECT_THAT(FailureOf(group.Run(AllReduce(four.gt(0), Reduction::kMean))), HasSubstr("not defined on bool[4]"));
    EXPECT_THAT(FailureOf(group.Run(AllReduce(four, four.to(at::kInt)))), HasSubstr("differ in dtype"));
    EXPECT_THAT(FailureOf(group.Run(AllReduce(four.expand({2, 4})))), HasSubstr("expanded"));
    EXPECT_THAT(FailureOf(group.Run(AllReduce(at::Tensor()))), HasSubstr("only dense"));
    EXPECT_THAT(FailureOf(group.Start(AllGather(four, {four}))),
                HasSubstr("float32[4] in the input but float32[2] in the output"));
    EXPECT_THAT(FailureOf(group.Run(AllGather(four, {four, four, four}))), HasSubstr("3 tensors does not fit 2 ranks"));
    EXPECT_THAT(FailureOf(group.Subgroup({1 - group.rank()})), HasSubstr("among them"));
    EXPECT_THAT(FailureOf(group.Subgroup({0, 1, 1})), HasSubstr("distinct"));
  });
}

TEST(GroupTest, ACoalescedBroadcastKeepsToItsBufferAndIsProfiled) {
  CommProfile profile;
  OnGroup(3,
          [&](Group& group) {
            const auto make = [&](int rank) {
              std::vector<at::Tensor> tensors;
              for (int i = 0; i < 24; ++i) {
                const at::Tensor tensor =
                    Pattern({i == 9 ? 300 : i % 5, 3}, kDtypes[i % 8], rank + i).to(i == 4 ? at::kCPU : group.device());
                tensors.push_back(i % 3 == 1 ? tensor.t() : i == 6 ? tensor[0][1] : tensor);
              }
              return tensors;
            };
            const auto broadcast = [&](int64_t buffer) {
              const std::vector<at::Tensor> tensors = make(group.rank());
              ASSERT_OK(BroadcastCoalesced(group, tensors, 1, buffer));
              for (size_t i = 0; i < tensors.size(); ++i) ExpectSame(tensors[i], make(1)[i]);
              ASSERT_OK(group.communicator().Synchronize());
            };
            broadcast(int64_t{250} << 20);
            ASSERT_EQ(profile.Rows().size(), 1);
            const CommProfile::Row whole = profile.Rows()[0];
            EXPECT_EQ(whole.calls, 1);
            EXPECT_GT(whole.time, absl::ZeroDuration());
            EXPECT_THAT(FormatProfile({whole}), testing::ContainsRegex("\nbroadcast +uint8\\[[0-9]+\\] +3 "));

            broadcast(256);
            int64_t calls = 0;
            for (const CommProfile::Row& row : profile.Rows()) {
              if (row.input == whole.input) continue;
              calls += row.calls;
              EXPECT_TRUE(row.bytes <= 256 || row.input == "bfloat16[300, 3]") << row.input;
            }
            EXPECT_THAT(calls, testing::AllOf(testing::Gt(3), testing::Lt(12)));

            std::vector<at::Tensor> tensors = make(0);
            if (group.rank() == 2) tensors[2] = tensors[2].to(at::kInt);
            EXPECT_THAT(FailureOf(BroadcastCoalesced(group, tensors, 0)),
                        HasSubstr("rank 0 has float32[2, 3] at position 2, but rank 2 has int32[2, 3]"));
          },
          {.profile = &profile});
}

}  // namespace
}  // namespace sluice
