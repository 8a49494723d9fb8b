#include "sluice/rpc/session.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "sluice/base/clock.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/version.h"
#include "sluice/rpc/coordinator/coordinator_client.h"
#include "sluice/rpc/coordinator/failure_messages.h"
#include "sluice/rpc/coordinator/job_status.h"
#include "sluice/rpc/coordinator/rendezvous.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {
namespace {

// How long a failing rank waits to hear which failure was first.
constexpr absl::Duration kVerdictWait = absl::Seconds(1);

class GrpcSession final : public Session {
 public:
  explicit GrpcSession(SessionOptions options) : options_(std::move(options)) {
    self_.set_rank(rank());
    self_.set_host(HostName());
    self_.set_pid(getpid());
  }

  ~GrpcSession() override {
    if (ticker_) Fail(absl::AbortedError("it quit before the job was done")).IgnoreError();
    ticker_.reset();
    client_.reset();
    // A later generation may have written its own job.json.
    if (std::error_code ignored; coordinator_ != nullptr && !options_.folder.empty() && !IsSuperseded()) {
      std::filesystem::remove(JobFile::PathIn(options_.folder), ignored);
    }
  }

  absl::Status Start() {
    if (rank() == 0) {
      // The claim of a generation that has regrouped outranks the lock of a frozen rank 0.
      const absl::Status claimed = ClaimFolder();
      if (IsSuperseded()) return Superseded();
      if (!options_.generation.regrouped) SLUICE_RETURN_IF_ERROR(claimed);
      SLUICE_ASSIGN_OR_RETURN(coordinator_, HostCoordinator(options_));
    }
    SLUICE_RETURN_IF_ERROR(ReachCoordinator(options_, std::bind_front(&GrpcSession::Attach, this)));
    ticker_.emplace(options_.timeouts.HeartbeatInterval(), [this] { Tick(); });
    const absl::MutexLock lock(mutex_);
    const absl::Status status = AwaitOrFail([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !members_.empty(); });
    // Once all ranks have joined, Start() succeeds. A later failure, however soon it comes, is reported by status().
    return members_.empty() ? status : absl::OkStatus();
  }

  const SessionOptions& options() const override { return options_; }
  // Set once, before Start() returns.
  const std::vector<Member>& members() const ABSL_NO_THREAD_SAFETY_ANALYSIS override { return members_; }

  absl::StatusOr<std::vector<std::string>> AllGather(std::string value) override {
    const Interruption waiting(*this, "the other ranks");
    proto::Report report;
    report.set_contribution(std::move(value));
    client_->Send(std::move(report));
    const absl::MutexLock lock(mutex_);
    SLUICE_RETURN_IF_ERROR(AwaitOrFail([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !gathered_.empty(); }));
    return std::exchange(gathered_, {});
  }

  absl::StatusOr<std::vector<std::string>> Confer(std::string value) override {
    proto::Report report;
    report.set_statement(std::move(value));
    client_->Send(std::move(report));
    const absl::MutexLock lock(mutex_);
    SLUICE_RETURN_IF_ERROR(
        AwaitOrFail([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !statements_.empty() || dismissed_; }));
    if (statements_.empty()) return absl::FailedPreconditionError("the job has ended");
    return std::exchange(statements_, {});
  }

  void RequestStop(std::string_view reason) override {
    proto::Report report;
    report.set_stop(reason);
    client_->Send(std::move(report));
  }

  std::optional<std::string> stop_request() const override {
    const absl::MutexLock lock(mutex_);
    return stop_request_;
  }

  void SetStep(int64_t step) override {
    const absl::MutexLock lock(mutex_);
    if (step != activity_.step()) activity_.set_serial(0);
    activity_.set_step(step);
  }
  void Work(std::string_view what) override { SetActivity(proto::Activity::WORKING, what); }
  void Await(std::string_view what) override { SetActivity(proto::Activity::WAITING, what); }
  void Idle() override { SetActivity(proto::Activity::IDLE, ""); }
  void Standby(std::string_view what) override { SetActivity(proto::Activity::STANDBY, what); }

  void SetOutstanding(int microbatches) override {
    const absl::MutexLock lock(mutex_);
    activity_.set_outstanding(microbatches);
  }

  void SetSlowRanks(const std::map<int, double>& factors) override {
    const absl::MutexLock lock(mutex_);
    *activity_.mutable_slow_ranks() = {factors.begin(), factors.end()};
  }

  absl::Status status() const override {
    // A rank that wakes from a freeze must not act before its next heartbeat tells it that the job has gone on.
    if (WasFrozen() && IsSuperseded()) return Superseded();
    const absl::MutexLock lock(mutex_);
    return failure_;
  }

  absl::Status Fail(const absl::Status& cause) override {
    const absl::MutexLock lock(mutex_);
    const auto never = [] { return false; };
    if (dismissed_) return cause;
    if (absl::IsUnavailable(cause)) AwaitOrFail(never, kVerdictWait).IgnoreError();
    if (!failure_.ok()) return failure_;
    // A bad-input message needs no activity. It names any rank but 0, since a file may be bad on one host only.
    const absl::Status own =
        absl::IsInvalidArgument(cause)
            ? BadInput(cause.message(), rank() == 0 ? "" : ", on " + NameOf(self_))
            : WithContext(cause, absl::StrCat(NameOf(self_), " failed ", DescribeActivity(activity_)));
    proto::Report report;
    *report.mutable_failure() = ToProto(own);
    client_->Send(std::move(report));
    AwaitOrFail(never, kVerdictWait).IgnoreError();
    SetFailure(own);
    return failure_;
  }

  std::shared_ptr<void> OnFailure(std::function<void(const absl::Status&)> handler) override {
    const absl::MutexLock lock(mutex_);
    if (!failure_.ok()) handler(failure_);
    const auto position = handlers_.insert(handlers_.end(), std::move(handler));
    return {this, [this, position](void*) {
              const absl::MutexLock lock(mutex_);
              handlers_.erase(position);
            }};
  }

  absl::Status Leave() override {
    Await("the other ranks to finish");
    proto::Report report;
    {
      // The coordinator compares this rank's last step with the other ranks'.
      const absl::MutexLock lock(mutex_);
      *report.mutable_heartbeat() = activity_;
      client_->Send(report);
    }
    report.mutable_leave();
    client_->Send(std::move(report));
    const absl::MutexLock lock(mutex_);
    return AwaitOrFail([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return dismissed_; });
  }

 private:
  // Locks the output folder, since two jobs in one folder would overwrite each other's job.json and results.
  absl::Status ClaimFolder() {
    if (options_.folder.empty()) return absl::OkStatus();
    const absl::StatusOr<FolderLock> lock = FolderLock::Acquire(options_.folder);
    if (absl::IsAlreadyExists(lock.status()))
      return BadInput(options_.folder.string(), ": another job is running in this folder");
    SLUICE_ASSIGN_OR_RETURN(claim_, lock);
    // A network file system may have no locks, or only per-host locks. So also check whether the job in job.json is
    // alive.
    const JobFile other = JobFile::Read(options_.folder).value_or(JobFile());
    if (const absl::StatusOr<Address> address = Address::Parse(other.address);
        address.ok() && !address->IsLoopback() && !options_.generation.regrouped && FetchJobStatus(other).ok()) {
      return BadInput(options_.folder.string(), ": another job is running in this folder, by its job.json at ",
                      other.address);
    }
    return absl::OkStatus();
  }

  void BeginWait(std::string_view what) override {
    const absl::MutexLock lock(mutex_);
    const auto& [state, description] = interrupted_.emplace_back(activity_.state(), activity_.description());
    // In a nested wait, keep the outer wait's description, which is the more informative.
    if (state == proto::Activity::WAITING) return Change(state, description);
    Change(proto::Activity::WAITING, absl::StrCat(what, description.empty() ? "" : " during ", description));
  }

  void EndWait() override {
    const absl::MutexLock lock(mutex_);
    Change(interrupted_.back().first, interrupted_.back().second);
    interrupted_.pop_back();
  }

  // Makes one attempt to join the coordinator. Returns OK on the coordinator's first notice, even if that is a refusal.
  absl::Status Attach(const Address& address, const std::string& token) {
    proto::Report report;
    proto::Join& join = *report.mutable_join();
    *join.mutable_member() = self_;
    join.set_world_size(world_size());
    join.mutable_attempt()->Assign(options_.launch.attempt.begin(), options_.launch.attempt.end());
    std::vector facts = options_.facts;
    facts.emplace_back("the version of Sluice", kVersion);
    for (const auto& [name, value] : facts) {
      proto::Fact& fact = *join.add_facts();
      fact.set_name(name);
      fact.set_value(value);
    }

    client_ = CoordinatorClient::Open(
        address, token, options_.tls,
        {std::bind_front(&GrpcSession::OnNotice, this, address), std::bind_front(&GrpcSession::OnClose, this)});
    client_->Send(std::move(report));
    absl::Status failure;
    {
      const absl::MutexLock lock(mutex_);
      AwaitOrFail([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return heard_ || !refusal_.ok(); },
                  options_.timeouts.heartbeat)
          .IgnoreError();
      if (heard_) return absl::OkStatus();
      failure = refusal_.ok() ? absl::UnavailableError("no answer") : refusal_;
      abandoned_ = true;
    }
    client_.reset();
    const absl::MutexLock lock(mutex_);
    abandoned_ = false;
    refusal_ = absl::OkStatus();
    return failure;
  }

  void OnNotice(const Address& coordinator, const proto::Notice& notice) {
    const absl::MutexLock lock(mutex_);
    if (abandoned_) return;
    heard_ = true;
    silent_for_ = absl::ZeroDuration();
    if (notice.has_heartbeat()) {
      rank0_activity_ = notice.heartbeat();
    } else if (notice.has_welcome()) {
      for (const proto::Member& member : notice.welcome().members()) {
        // A rank that the coordinator sees on loopback is on the coordinator's host.
        const bool with_coordinator = member.rank() == 0 || Address{member.ip()}.IsLoopback();
        members_.push_back({member.host(), with_coordinator ? coordinator.host : member.ip()});
      }
      rank0_ = notice.welcome().members(0);
    } else if (notice.has_gathered()) {
      gathered_.assign(notice.gathered().values().begin(), notice.gathered().values().end());
    } else if (notice.has_statements()) {
      statements_.assign(notice.statements().values().begin(), notice.statements().values().end());
    } else if (notice.has_stop()) {
      stop_request_ = notice.stop();
    } else if (notice.has_abort()) {
      SetFailure(FromProto(notice.abort()));
    } else if (notice.has_farewell()) {
      dismissed_ = true;
    }
    if (rank0_.host().empty()) rank0_.set_host(coordinator.host);
  }

  void OnClose(const absl::Status& status) {
    const absl::MutexLock lock(mutex_);
    if (!heard_) {
      refusal_ = status.ok() ? absl::UnavailableError("the connection closed") : status;
    } else {
      SetFailure(Died(rank0_, rank0_activity_));
    }
  }

  bool IsSuperseded() const { return options_.superseded && options_.superseded(); }

  bool WasFrozen() const {
    if (!options_.superseded) return false;
    const absl::MutexLock lock(mutex_);
    return MonotonicNow() - ticked_ > options_.timeouts.heartbeat / 2;
  }

  void Tick() {
    const absl::Duration now = MonotonicNow();
    // The other ranks hear from rank 0, which spares a shared file system their questions.
    const bool superseded = (rank() == 0 || WasFrozen()) && IsSuperseded();
    const absl::MutexLock lock(mutex_);
    ticked_ = now;
    if (superseded) SetFailure(Superseded());
    proto::Report report;
    *report.mutable_heartbeat() = activity_;
    client_->Send(std::move(report));
    silent_for_ += options_.timeouts.HeartbeatInterval();
    if (silent_for_ > options_.timeouts.heartbeat)
      SetFailure(HeartbeatTimeoutError(rank0_, rank0_activity_, options_.timeouts.heartbeat));
  }

  void SetActivity(proto::Activity::State state, std::string_view what) {
    const absl::MutexLock lock(mutex_);
    Change(state, what);
  }

  void Change(proto::Activity::State state, std::string_view what) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    activity_.set_state(state);
    activity_.set_description(what);
    activity_.set_serial(activity_.serial() + 1);
  }

  void SetFailure(const absl::Status& failure) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok() || dismissed_) return;
    failure_ = failure;
    for (const auto& handler : handlers_) handler(failure_);
  }

  // Waits until `ready`, a failure or the timeout, and returns the failure if there is one.
  template <typename Ready>
  absl::Status AwaitOrFail(const Ready& ready, absl::Duration timeout = absl::InfiniteDuration())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto done = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !failure_.ok() || ready(); };
    mutex_.AwaitWithTimeout(absl::Condition(&done), timeout);
    return failure_;
  }

  SessionOptions options_;
  FolderLock claim_;
  proto::Member self_;

  mutable absl::Mutex mutex_;
  // The state of the current Attach(): whether a notice has arrived, the error if the stream closed first, and whether
  // this rank gave up on the attempt.
  bool heard_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
  // Rank 0's identity and last activity. Rank 0 hosts the coordinator, so each rank must detect its death itself.
  proto::Member rank0_ ABSL_GUARDED_BY(mutex_);
  proto::Activity rank0_activity_ ABSL_GUARDED_BY(mutex_);
  // When Tick() last ran, by MonotonicNow().
  absl::Duration ticked_ ABSL_GUARDED_BY(mutex_) = MonotonicNow();
  absl::Duration silent_for_ ABSL_GUARDED_BY(mutex_);
  std::vector<Member> members_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> gathered_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> statements_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> stop_request_ ABSL_GUARDED_BY(mutex_);
  proto::Activity activity_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<proto::Activity::State, std::string>> interrupted_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<std::function<void(const absl::Status&)>> handlers_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<CoordinatorClient> client_;
  std::optional<Ticker> ticker_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> Session::Join(SessionOptions options) {
  const char* token = std::getenv(kTokenVariable);
  if (options.token.empty() && token != nullptr) options.token = token;
  SLUICE_RETURN_IF_ERROR(CheckTokenText(options.token));
  SLUICE_RETURN_IF_ERROR(CheckTls(options.tls));
  auto session = std::make_unique<GrpcSession>(std::move(options));
  SLUICE_RETURN_IF_ERROR(session->Start());
  return session;
}

std::string Session::interface() const {
  const auto on_loopback = [](const Member& member) { return Address{member.ip}.IsLoopback(); };
  return options().interface.empty() && std::ranges::all_of(members(), on_loopback) ? "lo" : options().interface;
}

int Session::local_rank() const {
  const auto own = members().begin() + rank();
  return options().launch.local_rank.value_or(std::ranges::count(members().begin(), own, own->host, &Member::host));
}

}  // namespace sluice
