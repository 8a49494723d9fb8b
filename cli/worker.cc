#include "sluice/cli/worker.h"

#include <unistd.h>

#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/comm/join.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/runtime/tensor_arena.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/stopped.h"
#include "sluice/trainer/train.h"

namespace sluice {
namespace {

// A job that was asked to stop must not be restarted, so this turns a restartable error into kCancelled for such a job.
absl::Status Final(const Session& session, const absl::Status& status) {
  return IsRestartable(status) && session.stop_request() ? absl::CancelledError(status.message()) : status;
}

// Ends the process shortly after the job fails, unless this object is destroyed first.
class ExitOnFailure {
 public:
  explicit ExitOnFailure(Session& session)
      : subscription_(session.OnFailure([this](const absl::Status& failure) {
          const absl::MutexLock lock(mutex_);
          failure_ = failure;
        })),
        thread_([this, &session] {
          const auto woken = [this] { return cancelled_ || !failure_.ok(); };
          absl::ReleasableMutexLock lock(mutex_);
          mutex_.Await(absl::Condition(&woken));
          if (mutex_.AwaitWithTimeout(absl::Condition(&cancelled_), absl::Milliseconds(700))) return;
          const absl::Status failure = failure_;
          lock.Release();
          _exit(Conclude(Final(session, failure)));
        }) {}

  ~ExitOnFailure() {
    const absl::MutexLock lock(mutex_);
    cancelled_ = true;
  }

 private:
  absl::Mutex mutex_;
  absl::Status failure_;
  bool cancelled_ = false;
  std::shared_ptr<void> subscription_;
  std::jthread thread_;
};

// Turns SIGTERM, SIGHUP and Ctrl-C into a stop request to the session. Before this rank has joined a session nothing
// can be lost, so the signals end the process.
class StopOnSignal {
 public:
  // Under `sluice run`, the terminal also sends Ctrl-C to the supervisor, which relays it to the workers.
  StopOnSignal() : signals_(/*interrupts=*/std::getenv(kReportPipeVariable) == nullptr) {}

  // Runs `body`, and passes stop signals to `session` meanwhile. Signals that arrive after `body` returns are ignored.
  absl::Status During(Session& session, const std::function<absl::Status()>& body) {
    Set(&session);
    const absl::Cleanup done = [this] { Set(nullptr); };
    return body();
  }

 private:
  void Set(Session* session) {
    const absl::MutexLock lock(mutex_);
    session_ = session;
    joined_ = true;
  }

  void Tick() {
    const std::optional<std::string> reason = StopSignals::reason();
    if (!reason) return;
    if (StopSignals::insistent()) _exit(Conclude(Interrupted()));
    const absl::MutexLock lock(mutex_);
    if (!joined_) _exit(Conclude(Stopped(absl::StrCat("stopped by ", *reason, " before the job had begun"))));
    if (session_ != nullptr) std::exchange(session_, nullptr)->RequestStop(*reason);
  }

  const StopSignals signals_;
  absl::Mutex mutex_;
  Session* session_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool joined_ ABSL_GUARDED_BY(mutex_) = false;
  const Ticker ticker_{absl::Milliseconds(50), [this] { Tick(); }};
};

}  // namespace

absl::Status AsRank(const JobSpec& job, const Launch& launch, const std::filesystem::path& folder,
                    const std::function<absl::Status(Session&)>& body) {
  if (launch.rank == 0) SLUICE_RETURN_IF_ERROR(PrepareOutput(folder));
  SessionOptions options = SessionOptionsOf(job, launch);
  options.folder = folder;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, JoinJob(std::move(options)));
  const ExitOnFailure watchdog(*session);
  return Final(*session, body(*session));
}

absl::Status RunWorker(LoadedConfig config, const LaunchFlags& flags, bool serve) {
  StopOnSignal stopper;
  UseTensorArena();
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch(flags));
  SLUICE_ASSIGN_OR_RETURN(JobSpec job, ResolveJob(std::move(config), launch.world_size,
                                                  serve ? JobSpec::Purpose::kServe : JobSpec::Purpose::kTrain));
  const absl::Time started = JobStart();
  return AsRank(job, launch, job.config.output(), [&](Session& session) {
    return stopper.During(session, [&] { return Train(job, session, started); });
  });
}

}  // namespace sluice
