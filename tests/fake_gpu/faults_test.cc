// Shows that the double catches mistakes, and that the real NCCL communicator and the engine survive NCCL's failures.
#include "ATen/ops/ones.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/comm/transports.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/verify/kernel_check.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/runtime/memory_tracker.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

const OnRanksOptions kShortTimeout = {.action_timeout = absl::Seconds(4)};

absl::StatusOr<std::unique_ptr<Pipeline>> Create(Session& session) {
  return Pipeline::Create(session, AwkwardModel(0), {.layout = {.schedule = "1f1b"}, .device = TestDevice(session)});
}

absl::Status TakeStep(Pipeline& pipeline) { return RunStep(pipeline, AwkwardBatch(4, 0)); }

// Takes a sound step on two ranks, and then one with `fault` on the rank given.
void WithFault(int rank, Fault fault, const std::function<void(const absl::Status&)>& check) {
  OnRanks(
      2,
      [&](Session& session) {
        ASSERT_OK_AND_ASSIGN(auto pipeline, Create(session));
        ASSERT_OK(TakeStep(*pipeline));
        ASSERT_OK(session.AllGather(""));
        ExpectViolations();
        if (session.rank() == rank) controls().fault = fault;
        absl::Status status = TakeStep(*pipeline);
        if (status.ok()) status = session.Leave();
        pipeline.reset();
        EXPECT_EQ(controls().aborts, status.ok() ? 0 : 1);
        if (session.rank() == rank || fault >= Fault::kInitFails) check(status);
      },
      kShortTimeout);
}

void ExpectCaught(Fault fault, const std::string& violation) {
  WithFault(0, fault,
            [&](const absl::Status&) { EXPECT_THAT(Violations(), testing::Contains(ContainsRegex(violation))); });
}

TEST(PlantedMistakeTest, ComputeDoesNotWaitForAReceive) {
  ExpectCaught(Fault::kComputeSkipsWaits, "does not wait for ncclRecv");
}

TEST(PlantedMistakeTest, ASendDoesNotWaitForCompute) {
  ExpectCaught(Fault::kSideStreamsSkipWaits, "ncclSend does not wait for");
}

TEST(PlantedMistakeTest, ATensorIsFreedDuringItsSend) {
  ExpectCaught(Fault::kRecordStreamSkipped, "freed for reuse while ncclSend");
}

TEST(PlantedMistakeTest, ACallInProgressIsNotPolled) { ExpectCaught(Fault::kInProgressIgnored, "still in progress"); }

TEST(PlantedMistakeTest, SendsAreSwapped) {
  ExpectCaught(Fault::kSendsSwapped, "a send of [0-9]+ elements .* met one of");
}

TEST(PlantedMistakeTest, BothPeersSendFirst) {
  OnRanks(
      2,
      [](Session& session) {
        ASSERT_OK_AND_ASSIGN(const auto communicator, OpenCommunicator(session, TestDevice(session)));
        // Real NCCL would pass a message this small through a buffer, and hide the deadlock.
        session.Await("a swap");
        ASSERT_OK(communicator->Send(1 - session.rank(), {"", {at::ones({1}, at::device(communicator->device()))}}));
        ASSERT_OK_AND_ASSIGN(const PendingMessage pending, communicator->Receive(1 - session.rank()));
        ASSERT_OK(pending());
        EXPECT_THAT(FailureOf(communicator->Synchronize()), HasSubstr("every rank has waited for 4s"));
      },
      kShortTimeout);
}

TEST(PlantedMistakeTest, RanksMakeDifferentCollectives) {
  OnGroup(2, [](Group& group) {
    ExpectViolations();
    group.Run(AllReduce(at::ones({4 + group.rank()}, at::device(group.device())))).IgnoreError();
    EXPECT_THAT(FailureOf(group.communicator().Synchronize()), HasSubstr("NCCL: fake error"));
    EXPECT_THAT(Violations(),
                testing::ElementsAre(ContainsRegex("ncclAllReduce of . elements .* met ncclAllReduce of .")));
  });
}

TEST(PlantedMistakeTest, AStartedCollectiveIsNotWaitedFor) {
  OnGroup(2, [](Group& group) {
    ExpectViolations();
    const at::Tensor tensor = at::ones({4}, at::device(group.device()));
    ASSERT_OK_AND_ASSIGN(const Work work, group.Start(AllReduce(tensor)));
    tensor.sum();
    EXPECT_THAT(Violations(), testing::Contains(HasSubstr("does not wait for ncclAllReduce")));
    EXPECT_OK(work());
  });
}

TEST(PlantedMistakeTest, TwoGroupsAreUsedInOppositeOrders) {
  OnGroup(
      2,
      [](Group& world) {
        ASSERT_OK_AND_ASSIGN(const auto other, world.Subgroup({0, 1}));
        const at::Tensor tensors = at::ones({2, 4}, at::device(world.device()));
        ASSERT_OK_AND_ASSIGN(const Work first, (world.rank() == 0 ? world : *other).Start(AllReduce(tensors[0])));
        ASSERT_OK((world.rank() == 0 ? *other : world).Run(AllReduce(tensors[1])));
        world.communicator().session().Await("two sums");
        EXPECT_THAT(FailureOf(world.communicator().Synchronize()), HasSubstr("every rank has waited for 4s"));
      },
      {}, kShortTimeout);
}

TEST(PlantedMistakeTest, ATensorIsMadeOnTheWrongDevice) {
  OnRanks(1, [](Session&) {
    const at::Tensor tensor = at::ones({2}, at::device(at::Device("fake:1")));
    EXPECT_THROW(tensor.add(at::ones({2})), c10::Error);
    EXPECT_THROW(tensor.add(at::ones({2}, at::device(at::kPrivateUse1))), c10::Error);
    EXPECT_EQ(controls().host_synchronisations, 0);
    EXPECT_EQ(tensor.sum().item<float>(), 2);
    EXPECT_EQ(controls().host_synchronisations, 1);
  });
}

void ExpectFailure(Fault fault, const std::string& message) {
  WithFault(1, fault, [&](const absl::Status& status) {
    EXPECT_THAT(FailureOf(status), ContainsRegex(message));
    EXPECT_THAT(Violations(), testing::IsEmpty());
  });
}

TEST(NcclFailureTest, ACallFails) {
  ExpectFailure(Fault::kSendFails,
                "^rank 1 .* at step 2 waiting for rank 0 to receive the gradients of microbatch 0 from stage 1: NCCL: "
                "fake error");
}

TEST(NcclFailureTest, AnErrorComesLater) {
  ExpectFailure(Fault::kAsyncError, "^rank 1 .* at step 2 .*: NCCL: fake error");
}

TEST(NcclFailureTest, ATransferNeverEnds) {
  ExpectFailure(Fault::kTransferHangs, "at step 2 .*(no progress for 4s|waiting for)");
}

TEST(NcclFailureTest, ACallThatTheJobsFailureCutsShortIsAbortedBeforeItsMemoryIsFreed) {
  OnGroup(2, [](Group& world) {
    Communicator& communicator = world.communicator();
    const Transfer transfer = {1 - world.rank(), at::ones({4}, at::device(world.device()))};
    // The rank that leaves this barrier first may fail the other's call.
    communicator.session().AllGather("").IgnoreError();
    communicator.session().Fail(absl::InternalError("a failure")).IgnoreError();
    EXPECT_THAT(FailureOf(communicator.Exchange({}, {&transfer, 1})), HasSubstr("a failure"));
    EXPECT_EQ(controls().aborts, 1);
  });
}

TEST(NcclFailureTest, AnAbortThatHangsIsLeftBehindAndTheUserIsTold) {
  absl::Status told;
  OnRanks(2,
          [&](Session& session) {
            ASSERT_OK_AND_ASSIGN(auto pipeline, Create(session));
            if (session.rank() == 1) controls().fault = Fault::kAbortHangs;
            ASSERT_OK(TakeStep(*pipeline));
            // The rank that leaves this barrier first may fail the other's call.
            session.AllGather("").IgnoreError();
            session.Fail(absl::InternalError("a failure")).IgnoreError();
            pipeline.reset();
            EXPECT_THAT(FailureOf(told), HasSubstr(session.rank() == 1 ? "could not be aborted" : "succeeded"));
          },
          {.on_stuck = [&](const absl::Status& cause) { told = cause; }});
}

TEST(VerifyTest, AModelThatFitsNoDeviceIsCheckedOnTheCpu) {
  OnRanks(2, [](Session& session) {
    Model model = AwkwardModel(0);
    int builds_on_cpu = 0;
    model.layers.back().build = [&, build = model.layers.back().build](LayerBuilder& builder) {
      if (builder.device().is_cpu()) ++builds_on_cpu;
      // Only the reference has the last layer on this rank.
      if (session.rank() == 0) controls().memory_limit = 0;
      return build(builder);
    };
    ASSERT_OK_AND_ASSIGN(
        const VerifyReport report,
        Verify(session, model, {.layout = {.schedule = "1f1b"}, .device = TestDevice(session)}, AwkwardBatch(3, 0)));
    EXPECT_TRUE(report.ok()) << report.ToString();
    EXPECT_EQ(builds_on_cpu, session.rank() == 0 ? 1 : 0);
  });
}

TEST(NcclFailureTest, TheStartFails) {
  OnRanks(2, [](Session& session) {
    if (session.rank() == 1) controls().fault = Fault::kInitFails;
    EXPECT_THAT(FailureOf(Create(session)), ContainsRegex("^rank 1 .* waiting for its connections: NCCL: fake error"));
  });
}

TEST(NcclClosingTest, AHealthyCommunicatorIsFlushedAndNotAborted) {
  OnRanks(2, [](Session& session) {
    ASSERT_OK_AND_ASSIGN(auto pipeline, Create(session));
    ASSERT_OK(TakeStep(*pipeline));
    ASSERT_OK(session.Leave());
    pipeline.reset();
    EXPECT_EQ(controls().finalised, 1);
    EXPECT_EQ(controls().aborts, 0);
  });
}

TEST(NcclVersionTest, OneWithoutALaunchOrderIsRefused) {
  OnRanks(2, [](Session& session) {
    controls().nccl_version = 22501;
    EXPECT_THAT(RefusalOf(Create(session)), HasSubstr("has loaded NCCL 2.25, but several communicators need 2.26"));
  });
}

TEST(GpuSharingTest, TwoRanksOnOneGpuAreRefused) {
  OnRanks(3, [](Session& session) {
    controls().device_count = 2;
    EXPECT_THAT(RefusalOf(Create(session)), HasSubstr("ranks 0 and 2 would share one GPU"));
  });
}

TEST(GpuSharingTest, RanksThatEachSeeTheirOwnAsDeviceZeroAreNot) {
  OnRanks(2, [](Session& session) {
    controls().device_count = 1;
    controls().first_uuid = session.rank();
    ASSERT_OK_AND_ASSIGN(const auto pipeline, Create(session));
    EXPECT_OK(TakeStep(*pipeline));
    EXPECT_OK(session.Leave());
  });
}

TEST(OutOfMemoryTest, InAPassItNamesTheStageAndTheRemedies) {
  OnRanks(2, [](Session& session) {
    ASSERT_OK_AND_ASSIGN(const auto pipeline, Create(session));
    const at::Tensor tokens = at::ones({64, 64}, at::kLong);
    if (session.rank() == 0) controls().memory_limit = AllocatedBytes(TestDevice(session)) + 200'000;
    const absl::Status failure = pipeline->ForwardBackward({{tokens, tokens}});
    EXPECT_TRUE(absl::IsResourceExhausted(failure));
    EXPECT_THAT(FailureOf(failure), ContainsRegex("^rank 0 .* forward of microbatch 0 on stage 0: layer embed: Fake "
                                                  "GPU out of memory.*more microbatches.*recompute"));
  });
}

TEST(OutOfMemoryTest, ForParametersItAsksForAnotherSplit) {
  OnRanks(2, [](Session& session) {
    ASSERT_OK(CheckKernelsAtStartUp(session, TestDevice(session), at::kFloat));
    if (session.rank() == 1) controls().memory_limit = 1000;
    EXPECT_THAT(FailureOf(Create(session)),
                ContainsRegex("^rank 1 .* parameters of stage 1: Fake GPU out of memory.*more ranks"));
  });
}

}  // namespace
}  // namespace sluice::fake_gpu
