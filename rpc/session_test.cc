// Sessions and mailboxes over real gRPC on loopback, with a thread for each rank. tests/ kills and freezes processes.
#include "sluice/rpc/session.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "sluice/base/testing.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/rpc/mailbox.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

SessionOptions Options(int rank, int world_size) { return {.launch = {rank, world_size}, .folder = TestFolder()}; }

// Runs `body` on a thread for each rank, starting the last rank first.
void OnRanks(int world_size, const std::function<void(Session&)>& body) {
  std::vector<std::jthread> threads;
  for (int rank = world_size - 1; rank >= 0; --rank) {
    threads.emplace_back([&body, options = Options(rank, world_size)] {
      ASSERT_OK_AND_ASSIGN(const auto session, Session::Join(options));
      body(*session);
    });
    absl::SleepFor(absl::Milliseconds(20));
  }
}

TEST(SessionTest, RanksMeetDespiteAStaleJobFile) {
  // The stale file points at a live coordinator that has another token.
  ASSERT_OK_AND_ASSIGN(const auto other, Session::Join({}));
  ASSERT_OK(JobFile{other->options().launch.coordinator, "stale"}.Write(TestFolder()));
  OnRanks(3, [](Session& session) {
    EXPECT_EQ(session.local_rank(), session.rank());
    using std::filesystem::perms;
    EXPECT_EQ(std::filesystem::status(JobFile::PathIn(session.options().folder)).permissions(),
              perms::owner_read | perms::owner_write);
    for (const std::string round : {"a", "b"}) {
      ASSERT_OK_AND_ASSIGN(const auto values, session.AllGather(round + std::to_string(session.rank())));
      EXPECT_THAT(values, ElementsAre(round + "0", round + "1", round + "2"));
    }
    EXPECT_OK(session.Leave());
  });
  EXPECT_FALSE(std::filesystem::exists(JobFile::PathIn(TestFolder())));
  EXPECT_OK(other->Leave());
}

TEST(SessionTest, ConferencesRunBesideGathersAndAStopReachesAll) {
  OnRanks(3, [](Session& session) {
    const std::string own = std::to_string(session.rank());
    std::jthread background([&] {
      for (int round = 0; round < 50; ++round)
        EXPECT_EQ(session.Confer(own).value(),
                  (own == "0" ? std::vector<std::string>{"0", "1", "2"} : std::vector<std::string>{"0"}));
    });
    for (int round = 0; round < 50; ++round)
      EXPECT_THAT(session.AllGather("g" + own).value(), ElementsAre("g0", "g1", "g2"));
    background.join();
    for (const int asker : {2, 1}) {
      if (session.rank() == asker) session.RequestStop(own);
      EXPECT_OK(session.AllGather(""));
    }
    EXPECT_EQ(session.stop_request(), "2");
    EXPECT_OK(session.Leave());
  });
}

TEST(SessionTest, TheFirstErrorReachesEveryRankAndEndsItsWaits) {
  OnRanks(3, [](Session& session) {
    absl::Notification told;
    const auto subscription = session.OnFailure([&](const absl::Status&) { told.Notify(); });
    session.SetStep(7);
    session.Work("the sums");
    const absl::Status failure =
        session.rank() == 1 ? session.Fail(absl::InternalError("boom")) : session.AllGather("").status();
    EXPECT_THAT(FailureOf(failure),
                testing::MatchesRegex(R"(rank 1 \(host .*\) failed at step 7 during the sums: boom)"));
    EXPECT_TRUE(told.HasBeenNotified());
    EXPECT_EQ(session.Fail(absl::InternalError("later")), failure);
  });
}

TEST(SessionTest, ARankThatQuitsFailsTheJob) {
  OnRanks(2, [](Session& session) {
    if (session.rank() == 0) return;
    EXPECT_THAT(FailureOf(session.Leave()), HasSubstr("quit before the job was done"));
  });
}

TEST(SessionTest, AWrongOrMissingTokenIsRefusedAndHarmsNothing) {
  ASSERT_OK_AND_ASSIGN(const auto session, Session::Join({}));
  const std::string& address = session->options().launch.coordinator;
  EXPECT_THAT(RefusalOf(Session::Join({.launch = {1, 2, address}, .token = "wrong"})),
              HasSubstr("refused this rank's SLUICE_TOKEN"));
  ASSERT_OK_AND_ASSIGN(const Address parsed, Address::Parse(address));
  grpc::ClientContext context;
  EXPECT_EQ(proto::Coordinator::NewStub(Dial(parsed, {}))->Attach(&context)->Finish().error_code(),
            grpc::UNAUTHENTICATED);
  EXPECT_THAT(FailureOf(Session::Join({.launch = {0, 1, address}})), HasSubstr("the port is taken"));
  EXPECT_OK(session->Leave());
}

TEST(SessionTest, AnAbsentCoordinatorEndsAtTheDeadline) {
  SessionOptions options = Options(1, 2);
  options.timeouts.rendezvous = absl::Milliseconds(100);
  EXPECT_THAT(FailureOf(Session::Join(options)), HasSubstr("job.json: No such file"));
}

TEST(MailboxTest, NeedsTheToken) {
  OnRanks(2, [](Session& session) {
    if (session.rank() == 0) {
      ASSERT_OK_AND_ASSIGN(const auto mailbox, Mailbox::Open(session));
      EXPECT_OK(session.Leave());
      return;
    }
    // Imitates the all-gather in Mailbox::Open(), to learn where rank 0 listens.
    const Address address = Address::Parse(session.AllGather("127.0.0.1:1").value()[0]).value();
    EXPECT_TRUE(address.IsLoopback());
    for (const std::string& token : {std::string(), std::string("wrong"), session.options().token}) {
      grpc::ClientContext context;
      if (!token.empty()) AttachToken(context, token);
      proto::Empty reply;
      const auto stream = proto::Mailbox::NewStub(Dial(address, {}))->Post(&context, &reply);
      stream->WritesDone();
      EXPECT_EQ(stream->Finish().error_code(), token == session.options().token ? grpc::OK : grpc::UNAUTHENTICATED);
    }
    EXPECT_OK(session.Leave());
  });
}

TEST(MailboxTest, KeepsOrderAndEndsWithTheSession) {
  OnRanks(3, [](Session& session) {
    ASSERT_OK_AND_ASSIGN(const auto mailbox, Mailbox::Open(session));
    const auto letter = [](int sender, int i) { return std::string(i == 50 ? 5 << 20 : i, static_cast<char>(sender)); };
    const int previous = (session.rank() + 2) % 3;
    for (int i = 0; i < 100; ++i) ASSERT_OK(mailbox->Post((session.rank() + 1) % 3, i % 2, letter(session.rank(), i)));
    for (const int channel : {1, 0}) {
      for (int i = channel; i < 100; i += 2)
        ASSERT_TRUE(mailbox->Take(previous, channel).value_or("?") == letter(previous, i));
    }
    // Rank 2 may fail while the others are still in this call.
    session.AllGather("").IgnoreError();
    if (session.rank() == 2) session.Fail(absl::InternalError("boom")).IgnoreError();
    EXPECT_THAT(FailureOf(mailbox->Take(previous, 0)), HasSubstr("boom"));
  });
}

}  // namespace
}  // namespace sluice
