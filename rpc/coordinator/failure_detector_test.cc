#include "sluice/rpc/coordinator/failure_detector.h"

#include "sluice/base/testing.h"

namespace sluice {
namespace {

using proto::Activity;

class FailureDetectorTest : public testing::Test {
 protected:
  absl::Status Join(int rank, const std::string& lr = "1", int world_size = 3) {
    proto::Join join;
    join.mutable_member()->set_rank(rank);
    join.mutable_member()->set_host("n" + std::to_string(rank));
    join.set_world_size(world_size);
    proto::Fact& fact = *join.add_facts();
    fact.set_name("lr");
    fact.set_value(lr);
    SLUICE_RETURN_IF_ERROR(detector_.Admit(join));
    detector_.Seat(join);
    return absl::OkStatus();
  }

  void JoinAll() {
    for (const int rank : {2, 0, 1}) ASSERT_OK(Join(rank));
  }

  // Advances time, with heartbeats from one rank for each of `states`. The ranks in `moving` make progress.
  void Pass(absl::Duration time, const std::vector<Activity::State>& states, const std::vector<int>& moving = {}) {
    for (; time > absl::ZeroDuration(); time -= Timeouts().HeartbeatInterval()) {
      for (int rank = 0; rank < std::ssize(states); ++rank) {
        proto::Report report;
        Activity& activity = *report.mutable_heartbeat();
        activity.set_state(states[rank]);
        activity.set_step(41);
        activity.set_description(states[rank] == Activity::IDLE ? "" : "X");
        activity.set_serial(std::ranges::count(moving, rank) > 0 ? ++serial_ : standing_[rank]);
        detector_.OnReport(rank, report);
      }
      detector_.Tick();
    }
  }

  int64_t serial_ = 0;
  // The activity serial that each rank reports while it makes no progress.
  std::vector<int64_t> standing_ = {0, 0, 0};
  // The message of the abort notice that rank 0 has received.
  std::string verdict_;
  FailureDetector detector_{3, Timeouts(), [this](int rank, const proto::Notice& notice) {
                              if (rank == 0) verdict_ += notice.abort().message();
                            }};
};

TEST_F(FailureDetectorTest, NoWaitIsTimedWhileARankIsOnStandby) {
  JoinAll();
  Pass(absl::Hours(1), {Activity::STANDBY, Activity::WAITING, Activity::WAITING});
  EXPECT_EQ(verdict_, "");
  Pass(absl::Seconds(1), {Activity::STANDBY, Activity::WAITING, Activity::WORKING});
  EXPECT_THAT(verdict_, testing::StartsWith("rank 2 (host n2) is stuck"));
}

TEST_F(FailureDetectorTest, NamesTheRanksThatNeverCame) {
  ASSERT_OK(Join(0));
  Pass(absl::Minutes(5), {Activity::IDLE});
  EXPECT_EQ(verdict_, "");
  Pass(absl::Seconds(1), {Activity::IDLE});
  EXPECT_EQ(verdict_, "ranks 1, 2 did not join within 5m");
}

TEST_F(FailureDetectorTest, NamesADisagreement) {
  ASSERT_OK(Join(0));
  ASSERT_OK(Join(1, "2"));
  ASSERT_OK(Join(2));
  EXPECT_EQ(verdict_, "rank 1 (host n1) disagrees with rank 0 on lr (2 against 1)");
}

TEST_F(FailureDetectorTest, AWrongWorldSizeFailsTheRendezvousForLatecomersToo) {
  ASSERT_OK(Join(0));
  EXPECT_EQ(RefusalOf(Join(1, "1", 2)), "rank 1 (host n1) has a world size of 2, but rank 0 has 3");
  EXPECT_EQ(RefusalOf(Join(2)), verdict_);
}

TEST_F(FailureDetectorTest, AStrayWorkerDoesNotHarmARunningJob) {
  JoinAll();
  EXPECT_THAT(RefusalOf(Join(1)), testing::HasSubstr("two workers claim rank 1"));
  EXPECT_EQ(verdict_, "");
}

TEST_F(FailureDetectorTest, OnlyTheFirstFailureIsAnnounced) {
  JoinAll();
  Pass(absl::Seconds(1), {Activity::WAITING, Activity::WORKING, Activity::WAITING});
  detector_.OnDisconnect(1);
  detector_.OnDisconnect(2);
  EXPECT_EQ(verdict_, "rank 1 (host n1) died, last seen at step 41 during X");
}

TEST_F(FailureDetectorTest, ASilentRankIsNamedAtTheTimeoutAndNotBefore) {
  JoinAll();
  Pass(absl::Seconds(10), {Activity::WAITING, Activity::WAITING});
  EXPECT_EQ(verdict_, "");
  Pass(absl::Seconds(1), {Activity::WAITING, Activity::WAITING});
  EXPECT_EQ(verdict_, "rank 2 (host n2) is frozen or cut off, last seen before step 1: no heartbeat for 10s");
}

TEST_F(FailureDetectorTest, AStuckActionIsNamedAndNotThoseWhoWaitForIt) {
  JoinAll();
  Pass(absl::Minutes(11), {Activity::WAITING, Activity::WORKING, Activity::WORKING}, {2});
  EXPECT_EQ(verdict_, "rank 1 (host n1) is stuck at step 41 during X: no progress for 10m");
}

TEST_F(FailureDetectorTest, OfRanksThatStandStillInTheirWorkTheHindmostIsNamed) {
  JoinAll();
  standing_ = {9, 9, 7};
  Pass(absl::Minutes(11), {Activity::WORKING, Activity::WORKING, Activity::WORKING});
  EXPECT_THAT(verdict_, testing::StartsWith("rank 2 (host n2) is stuck"));
}

TEST_F(FailureDetectorTest, LongWaitsAreFineWhileAnyRankMovesOrAllAreIdle) {
  JoinAll();
  Pass(absl::Hours(1), {Activity::WAITING, Activity::WORKING, Activity::IDLE}, {1});
  Pass(absl::Hours(1), {Activity::IDLE, Activity::IDLE, Activity::IDLE});
  EXPECT_EQ(verdict_, "");
}

TEST_F(FailureDetectorTest, AStandstillNamesTheRankThatNeverCameBack) {
  JoinAll();
  Pass(absl::Minutes(11), {Activity::WAITING, Activity::WAITING, Activity::IDLE});
  EXPECT_EQ(verdict_, "rank 2 (host n2) is stuck at step 41: no progress for 10m");
}

TEST_F(FailureDetectorTest, ADeadlockListsEveryWait) {
  JoinAll();
  Pass(absl::Minutes(11), {Activity::WAITING, Activity::WAITING, Activity::WAITING});
  EXPECT_THAT(verdict_, testing::StartsWith(
                            "every rank has waited for 10m: rank 0 (host n0) is at step 41 waiting for X; rank 1"));
}

TEST_F(FailureDetectorTest, RanksOfAnotherAttemptAreTurnedAwayWithoutHarm) {
  std::vector<proto::Notice> notices;
  FailureDetector detector(1, Timeouts(), [&](int, const proto::Notice& notice) { notices.push_back(notice); }, {0, 2});
  const auto join = [](const std::vector<int64_t>& attempt) {
    proto::Join request;
    request.set_world_size(1);
    request.mutable_attempt()->Assign(attempt.begin(), attempt.end());
    return request;
  };
  for (const std::vector<int64_t>& earlier : {std::vector<int64_t>(), {0, 1}})
    EXPECT_THAT(FailureOf(detector.Admit(join(earlier))), testing::HasSubstr("left over from an earlier attempt"));
  EXPECT_TRUE(absl::IsUnavailable(detector.Admit(join({1}))));
  ASSERT_OK(detector.Admit(join({0, 2})));
  detector.Seat(join({0, 2}));
  EXPECT_TRUE(notices.back().has_welcome());
  // A restarted rank whose launcher does not count restarts is told to wait for the next coordinator.
  detector.OnDisconnect(0);
  EXPECT_TRUE(absl::IsUnavailable(detector.Admit(join({0, 2}))));
}

}  // namespace
}  // namespace sluice
