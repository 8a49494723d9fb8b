#include "sluice/rpc/coordinator/failure_detector.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/rpc/coordinator/failure_messages.h"
#include "sluice/rpc/generation.h"

namespace sluice {
namespace {

constexpr size_t kMaxListed = 8;

std::pair<int64_t, int64_t> PositionOf(const proto::Activity& activity) { return {activity.step(), activity.serial()}; }

std::string JoinSome(std::vector<std::string> items, std::string_view separator) {
  if (const size_t total = items.size(); total > kMaxListed) {
    items.resize(kMaxListed);
    items.push_back(absl::StrCat("and ", total - kMaxListed, " more"));
  }
  return absl::StrJoin(items, separator);
}

}  // namespace

FailureDetector::FailureDetector(int world_size, const Timeouts& timeouts, Sender send, std::vector<int64_t> attempt)
    : timeouts_(timeouts), send_(std::move(send)), attempt_(std::move(attempt)), ranks_(world_size) {}

absl::Status FailureDetector::Admit(const proto::Join& join) {
  if (std::ranges::lexicographical_compare(join.attempt(), attempt_)) {
    return absl::FailedPreconditionError(
        absl::StrCat(NameOf(join.member()), " is left over from an earlier attempt: the job has been restarted"));
  }
  if (std::ranges::lexicographical_compare(attempt_, join.attempt()) || (started_ && over_))
    return absl::UnavailableError("the coordinator at that address is left over from before the job restarted");
  if (!failure_.ok()) return failure_;
  const int rank = join.member().rank();
  absl::Status refusal;
  if (join.world_size() != std::ssize(ranks_) || rank < 0 || rank >= join.world_size()) {
    refusal =
        BadInput(NameOf(join.member()), " has a world size of ", join.world_size(), ", but rank 0 has ", ranks_.size());
  } else if (ranks_[rank].seated) {
    const proto::Member& first = ranks_[rank].join.member();
    refusal = BadInput("two workers claim rank ", rank, ": process ", first.pid(), " on ", first.host(),
                       " and process ", join.member().pid(), " on ", join.member().host());
  }
  if (!refusal.ok() && !started_) Abort(refusal);
  return refusal;
}

void FailureDetector::Seat(const proto::Join& join) {
  Rank& rank = ranks_[join.member().rank()];
  rank.join = join;
  rank.seated = true;
  // Tells the rank that it has reached its coordinator.
  proto::Notice notice;
  notice.mutable_heartbeat();
  send_(join.member().rank(), notice);

  if (!std::ranges::all_of(ranks_, &Rank::seated)) return;
  if (const absl::Status status = CheckAgreement(); !status.ok()) return Abort(status);
  for (const Rank& each : ranks_) *notice.mutable_welcome()->add_members() = each.join.member();
  started_ = true;
  if (stop_) Broadcast(*stop_);
  Broadcast(notice);
}

void FailureDetector::OnReport(int rank, const proto::Report& report) {
  if (over_) return;
  Rank& sender = ranks_[rank];
  sender.silent_for = absl::ZeroDuration();
  if (report.has_heartbeat()) {
    if (PositionOf(report.heartbeat()) != PositionOf(sender.activity)) sender.unchanged_for = absl::ZeroDuration();
    sender.activity = report.heartbeat();
  } else if (report.has_failure()) {
    Abort(FromProto(report.failure()));
  } else if (report.has_contribution()) {
    sender.contributions.push_back(report.contribution());
    FinishGather();
  } else if (report.has_statement()) {
    sender.statements.push_back(report.statement());
    FinishConference();
  } else if (report.has_stop()) {
    RequestStop(report.stop());
  } else if (report.has_leave()) {
    sender.left = true;
    if (!std::ranges::all_of(ranks_, &Rank::left)) return;
    over_ = true;
    proto::Notice notice;
    notice.mutable_farewell();
    Broadcast(notice);
  }
}

void FailureDetector::OnDisconnect(int rank) { Abort(Died(ranks_[rank].join.member(), ranks_[rank].activity)); }

void FailureDetector::RequestStop(const std::string& reason) {
  // A real stop replaces a request to regroup.
  if (over_ || (stop_ && stop_->stop() != kRegroupReason)) return;
  stop_.emplace().set_stop(reason);
  if (started_) Broadcast(*stop_);
}

void FailureDetector::Tick() {
  if (over_) return;
  const absl::Duration interval = timeouts_.HeartbeatInterval();
  age_ += interval;
  for (Rank& rank : ranks_) {
    if (!rank.seated) continue;
    if (started_) rank.unchanged_for += interval;
    rank.silent_for += interval;
    if (rank.silent_for > timeouts_.heartbeat)
      return Abort(HeartbeatTimeoutError(rank.join.member(), rank.activity, timeouts_.heartbeat));
  }
  if (const absl::Status status = started_ ? CheckProgress() : CheckArrivals(); !status.ok()) return Abort(status);
  proto::Notice notice;
  *notice.mutable_heartbeat() = ranks_[0].activity;
  Broadcast(notice);
}

proto::JobStatus FailureDetector::Status() const {
  proto::JobStatus status;
  for (const Rank& rank : ranks_) {
    proto::JobStatus::Rank& entry = *status.add_ranks();
    if (!rank.seated) continue;
    *entry.mutable_member() = rank.join.member();
    *entry.mutable_activity() = rank.activity;
    entry.set_unchanged_seconds(absl::ToDoubleSeconds(rank.unchanged_for));
  }
  return status;
}

void FailureDetector::Broadcast(const proto::Notice& notice) {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (ranks_[rank].seated) send_(rank, notice);
  }
}

void FailureDetector::Abort(const absl::Status& failure) {
  if (std::exchange(over_, true)) return;
  failure_ = failure;
  proto::Notice notice;
  *notice.mutable_abort() = ToProto(failure);
  Broadcast(notice);
}

std::optional<proto::Notice::Gathered> FailureDetector::TakeRound(std::deque<std::string> Rank::* queue) {
  if (std::ranges::any_of(ranks_, [&](const Rank& rank) { return (rank.*queue).empty(); })) return std::nullopt;
  proto::Notice::Gathered round;
  for (Rank& rank : ranks_) {
    round.add_values(std::move((rank.*queue).front()));
    (rank.*queue).pop_front();
  }
  return round;
}

void FailureDetector::FinishGather() {
  std::optional<proto::Notice::Gathered> round = TakeRound(&Rank::contributions);
  if (!round) return;
  proto::Notice notice;
  *notice.mutable_gathered() = *std::move(round);
  Broadcast(notice);
}

void FailureDetector::FinishConference() {
  std::optional<proto::Notice::Gathered> round = TakeRound(&Rank::statements);
  if (!round) return;
  proto::Notice notice;
  *notice.mutable_statements() = *std::move(round);
  send_(0, notice);
  notice.mutable_statements()->mutable_values()->DeleteSubrange(1, static_cast<int>(ranks_.size()) - 1);
  for (int rank = 1; rank < std::ssize(ranks_); ++rank) send_(rank, notice);
}

absl::Status FailureDetector::CheckAgreement() const {
  for (const Rank& rank : ranks_) {
    // Maps each fact's name to rank 0's value and this rank's value.
    std::map<std::string, std::pair<std::string, std::string>> values;
    for (const proto::Fact& fact : ranks_[0].join.facts()) values[fact.name()].first = fact.value();
    for (const proto::Fact& fact : rank.join.facts()) values[fact.name()].second = fact.value();
    std::vector<std::string> differences;
    for (const auto& [name, pair] : values) {
      const auto shown = [](const std::string& value) { return value.empty() ? "unset" : value; };
      if (pair.first != pair.second)
        differences.push_back(absl::StrCat(name, " (", shown(pair.second), " against ", shown(pair.first), ")"));
    }
    if (!differences.empty())
      return BadInput(NameOf(rank.join.member()), " disagrees with rank 0 on ", JoinSome(differences, ", "));
  }
  return absl::OkStatus();
}

absl::Status FailureDetector::CheckArrivals() const {
  if (age_ <= timeouts_.rendezvous) return absl::OkStatus();
  std::vector<std::string> missing;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!ranks_[rank].seated) missing.push_back(absl::StrCat(rank));
  }
  return absl::DeadlineExceededError(absl::StrCat(missing.size() == 1 ? "rank " : "ranks ", JoinSome(missing, ", "),
                                                  " did not join within ", absl::FormatDuration(timeouts_.rendezvous)));
}

absl::Status FailureDetector::CheckProgress() const {
  const Rank& ahead = *std::ranges::max_element(ranks_, {}, [](const Rank& rank) { return rank.activity.step(); });
  for (const Rank& rank : ranks_) {
    if (rank.left && !ahead.left && rank.activity.step() < ahead.activity.step()) {
      return absl::FailedPreconditionError(absl::StrCat(NameOf(rank.join.member()), " has finished, but ",
                                                        NameOf(ahead.join.member()), " went on to step ",
                                                        ahead.activity.step(), "; all ranks must take the same steps"));
    }
  }
  const auto overdue = [&](const Rank& rank) { return rank.unchanged_for > timeouts_.action; };
  const auto in_state = [](proto::Activity::State state) {
    return [state](const Rank& rank) { return rank.activity.state() == state; };
  };
  const auto stuck = [&](const Rank& rank) {
    return absl::DeadlineExceededError(absl::StrCat(NameOf(rank.join.member()), " is stuck ",
                                                    DescribeActivity(rank.activity), ": no progress for ",
                                                    absl::FormatDuration(timeouts_.action)));
  };
  // On a GPU, a rank that has issued a collective keeps running until its host blocks behind that collective, in some
  // later work. So among the ranks that are stalled while working, blame the one that is furthest behind.
  const Rank* furthest_behind = nullptr;
  for (const Rank& rank : ranks_) {
    if (rank.activity.state() != proto::Activity::WORKING || rank.unchanged_for < timeouts_.action / 2) continue;
    if (furthest_behind == nullptr || PositionOf(rank.activity) < PositionOf(furthest_behind->activity))
      furthest_behind = &rank;
  }
  if (furthest_behind != nullptr && overdue(*furthest_behind)) return stuck(*furthest_behind);
  // A rank may wait for any time while others work. Waits time out only once no rank has progressed for the whole
  // timeout.
  if (std::ranges::any_of(ranks_, in_state(proto::Activity::STANDBY)) || !std::ranges::all_of(ranks_, overdue) ||
      std::ranges::none_of(ranks_, in_state(proto::Activity::WAITING))) {
    return absl::OkStatus();
  }
  if (const auto idle = std::ranges::find_if(ranks_, in_state(proto::Activity::IDLE)); idle != ranks_.end())
    return stuck(*idle);
  std::vector<std::string> waits;
  waits.reserve(ranks_.size());
  for (const Rank& rank : ranks_)
    waits.push_back(absl::StrCat(NameOf(rank.join.member()), " is ", DescribeActivity(rank.activity)));
  return absl::DeadlineExceededError(
      absl::StrCat("every rank has waited for ", absl::FormatDuration(timeouts_.action), ": ", JoinSome(waits, "; ")));
}

}  // namespace sluice
