// What every Communicator must do. Each transport's test target links this and picks the transport by environment.
#include <sys/resource.h>

#include <csignal>

#include "ATen/core/jit_type.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/full.h"
#include "absl/time/clock.h"
#include "sluice/base/testing.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/comm/value_codec.h"

namespace sluice {
namespace {

using testing::HasSubstr;

void OnCommunicators(int ranks, const std::function<void(Communicator&, Session&)>& body,
                     const OnRanksOptions& options = {}) {
  OnGroup(ranks, [&](Group& group) { body(group.communicator(), group.communicator().session()); }, {}, options);
}

absl::StatusOr<Message> ReceiveNow(Communicator& communicator, int peer) {
  SLUICE_ASSIGN_OR_RETURN(const PendingMessage pending, communicator.Receive(peer));
  return pending();
}

at::Tensor Ramp(int64_t size, int64_t first, at::Device device) {
  return at::arange(first, first + size, at::device(device).dtype(at::kLong));
}

TEST(ConformanceTest, CarriesEveryDtypeShapeAndStride) {
  OnCommunicators(2, [](Communicator& communicator, Session&) {
    for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kShort, at::kInt,
                                       at::kLong, at::kByte, at::kBool, at::kComplexFloat}) {
      const at::Tensor grid = Ramp(35, 0, communicator.device()).view({5, 7}).to(dtype);
      const std::vector<at::Tensor> tensors = {
          grid,        grid.t(),  grid.slice(1, 1, 6, 2), grid[2].expand({3, 7}), grid[1][3], grid.slice(0, 0, 0),
          grid.conj(), grid.cpu()};
      const std::string note("a\0b", 3);
      if (communicator.rank() == 0) {
        ASSERT_OK(communicator.Send(1, {note, tensors}));
        continue;
      }
      ASSERT_OK_AND_ASSIGN(const Message message, ReceiveNow(communicator, 0));
      EXPECT_EQ(message.note, note);
      ASSERT_EQ(message.tensors.size(), tensors.size());
      for (size_t i = 0; i < tensors.size(); ++i) {
        EXPECT_TRUE(message.tensors[i].is_contiguous());
        ExpectSame(message.tensors[i], tensors[i]);
      }
    }
  });
}

TEST(ConformanceTest, KeepsOrderBetweenAllPairsWhateverTheSizes) {
  OnCommunicators(4, [](Communicator& communicator, Session&) {
    std::vector<int> peers = {0, 1, 2, 3};
    std::erase(peers, communicator.rank());
    ASSERT_OK(communicator.Connect(peers));
    std::vector<std::pair<PendingMessage, at::Tensor>> posted;
    for (int i = 0; i < 160; ++i) {
      const int from = i % 4, to = i / 4 % 4;
      if (from == to) continue;
      // The sender drops each tensor at once, so the transport has to keep it.
      const auto make = [&] {
        return Ramp(i % 7 == 0 ? 300'000 : i % 3 == 0 ? 2000 : i % 5, i, communicator.device());
      };
      if (from == communicator.rank()) {
        ASSERT_OK(communicator.Send(to, {std::string(i % 11 == 0 ? 100'000 : 0, 'x'), {make()}}));
      } else if (to == communicator.rank()) {
        ASSERT_OK_AND_ASSIGN(PendingMessage pending, communicator.Receive(from));
        posted.emplace_back(std::move(pending), make());
      }
    }
    // Waits need not follow the order of posting.
    for (; !posted.empty(); posted.pop_back()) {
      ASSERT_OK_AND_ASSIGN(const Message message, posted.back().first());
      ExpectSame(message.tensors.at(0), posted.back().second);
    }
  });
}

TEST(ConformanceTest, ATensorMayBeOverwrittenAfterFlush) {
  OnCommunicators(2, [](Communicator& communicator, Session&) {
    const at::Tensor tensor = Ramp(1 << 21, 0, communicator.device());
    for (int round = 0; round < 8; ++round) {
      if (communicator.rank() == 0) {
        ASSERT_OK(communicator.Send(1, {"", {tensor}}));
        ASSERT_OK(communicator.Flush());
      } else {
        ASSERT_OK_AND_ASSIGN(const Message message, ReceiveNow(communicator, 0));
        ExpectSame(message.tensors.at(0), tensor);
      }
      tensor.add_(1);
    }
  });
}

TEST(ConformanceTest, ATransferEndsWhileTheReceiverIsBusyElsewhere) {
  OnCommunicators(2, [](Communicator& communicator, Session& session) {
    const at::Tensor tensor = Ramp(1 << 22, 0, communicator.device());
    if (communicator.rank() == 0) {
      ASSERT_OK(communicator.Send(1, {"", {tensor}}));
      ASSERT_OK(communicator.Flush());
      ASSERT_OK(communicator.Synchronize());
      ASSERT_OK(session.AllGather(""));
      return;
    }
    ASSERT_OK_AND_ASSIGN(const PendingMessage pending, communicator.Receive(0));
    ASSERT_OK(session.AllGather(""));
    ASSERT_OK_AND_ASSIGN(const Message message, pending());
    ExpectSame(message.tensors.at(0), tensor);
  });
}

TEST(ConformanceTest, WaitingLeavesTheCoreFree) {
  OnCommunicators(2, [](Communicator& communicator, Session&) {
    const auto used = [] {
      rusage usage = {};
      getrusage(RUSAGE_SELF, &usage);
      return absl::DurationFromTimeval(usage.ru_utime) + absl::DurationFromTimeval(usage.ru_stime);
    };
    if (communicator.rank() == 0) {
      absl::SleepFor(absl::Seconds(1));
      ASSERT_OK(communicator.Send(1, {}));
      return;
    }
    // Processor time, not wall time: a load on the machine cannot raise it.
    const absl::Duration before = used();
    ASSERT_OK(ReceiveNow(communicator, 0));
    EXPECT_LT(used() - before, absl::Milliseconds(250));
  });
}

TEST(ConformanceTest, ValuesKeepTheirStructureAndTypes) {
  OnCommunicators(3, [](Communicator& communicator, Session&) {
    const at::Tensor leaf = at::full({2}, 1.5, at::device(communicator.device())).requires_grad_();
    c10::Dict<std::string, at::Tensor> dict;
    dict.insert("z", leaf.mul(2));
    dict.insert("a", leaf.detach());
    const Value sent =
        c10::ivalue::Tuple::create({Value(), true, -7, 0.25, "\xff text", std::vector<int64_t>{1, 2}, std::vector{leaf},
                                    dict, at::Tensor(), c10::ivalue::Tuple::create(std::vector<Value>())});
    ASSERT_OK_AND_ASSIGN(const Value value, BroadcastValue(communicator, "all kinds",
                                                           communicator.rank() == 2 ? sent : Value(), /*root=*/2));
    const std::vector<Value> items = value.toTupleRef().elements().vec();
    for (const int i : {0, 1, 2, 3, 4, 5, 9}) EXPECT_EQ(items[i], sent.toTupleRef().elements().vec()[i]);
    EXPECT_THAT(items[5].toIntVector(), testing::ElementsAre(1, 2));
    ExpectSame(items[6].toTensorVector().at(0), leaf);
    const auto typed = items[7].to<c10::Dict<std::string, at::Tensor>>();
    EXPECT_EQ(typed.begin()->key(), "z");
    EXPECT_TRUE(typed.at("z").requires_grad());
    EXPECT_FALSE(typed.at("a").requires_grad());
    EXPECT_FALSE(items[8].toTensor().defined());

    ASSERT_OK_AND_ASSIGN(const std::vector<Value> ranks, GatherValues(communicator, "ranks", communicator.rank()));
    EXPECT_EQ(ranks, (communicator.rank() == 0 ? std::vector<Value>{0, 1, 2} : std::vector<Value>{}));
    ASSERT_OK_AND_ASSIGN(const std::vector<Value> all,
                         AllGatherValues(communicator, "anything", items[communicator.rank() + 4]));
    ASSERT_EQ(all.size(), 3);
    EXPECT_EQ(all[0], items[4]);
    EXPECT_EQ(all[1], items[5]);
    ExpectSame(all[2].toTensorVector().at(0), leaf);
  });
}

TEST(ConformanceTest, MisuseIsAnErrorThatSaysWhy) {
  OnCommunicators(2, [](Communicator& communicator, Session&) {
    const int peer = 1 - communicator.rank();
    EXPECT_THAT(FailureOf(communicator.Send(2, {})), HasSubstr("has no peer 2"));
    EXPECT_THAT(FailureOf(communicator.Receive(communicator.rank())), HasSubstr("has no peer"));
    EXPECT_THAT(FailureOf(communicator.Send(peer, {"", {Ramp(3, 0, at::kCPU).to_sparse()}})), HasSubstr("only dense"));
    EXPECT_THAT(FailureOf(SendValue(communicator, peer, "", at::Device(at::kCPU))),
                HasSubstr("type Device cannot cross"));
    if (peer == 1) {
      EXPECT_OK(SendValue(communicator, peer, "apples", 1));
    } else {
      EXPECT_THAT(FailureOf(ReceiveValue(communicator, peer, "pears")),
                  HasSubstr(R"(expected "pears" from rank 0, which sent "apples")"));
    }
  });
}

class DeathConformanceTest : public testing::TestWithParam<int> {};

TEST_P(DeathConformanceTest, AKilledRankEndsEveryWaitAndIsNamed) {
  const int victim = GetParam();
  OnCommunicators(3,
                  [&](Communicator& communicator, Session& session) {
                    // Pass messages around the ring until a rank dies, so that transfers are in flight when it does.
                    const int next = (communicator.rank() + 1) % 3, previous = (communicator.rank() + 2) % 3;
                    absl::Status status;
                    for (int round = 0; status.ok(); ++round) {
                      if (communicator.rank() != 0) status.Update(ReceiveNow(communicator, previous).status());
                      status.Update(communicator.Send(next, {"", {Ramp(1 << 20, 0, communicator.device())}}));
                      if (round == 3 && communicator.rank() == victim) raise(SIGKILL);
                      if (communicator.rank() == 0) status.Update(ReceiveNow(communicator, previous).status());
                      status.Update(communicator.Synchronize());
                    }
                    EXPECT_THAT(FailureOf(session.Fail(status)),
                                testing::ContainsRegex(absl::StrCat("^rank ", victim, " .* died")));
                  },
                  {.doomed = {victim}});
}

TEST_P(DeathConformanceTest, AKilledRankEndsEveryCollective) {
  const int victim = GetParam();
  OnGroup(3,
          [&](Group& group) {
            absl::Status status;
            for (int round = 0; status.ok(); ++round) {
              const absl::StatusOr<Work> work = group.Start(AllReduce(Ramp(1 << 20, 0, group.device())));
              if (round == 3 && group.rank() == victim) raise(SIGKILL);
              status = work.ok() ? (*work)() : work.status();
              status.Update(group.Run(Barrier()));
            }
            EXPECT_THAT(FailureOf(group.communicator().session().Fail(status)),
                        testing::ContainsRegex(absl::StrCat("^rank ", victim, " .* died")));
          },
          {}, {.doomed = {victim}});
}

INSTANTIATE_TEST_SUITE_P(Victims, DeathConformanceTest, testing::Values(0, 1));

}  // namespace
}  // namespace sluice
