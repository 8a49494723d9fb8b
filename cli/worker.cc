#include "sluice/cli/worker.h"

#include <unistd.h>

#include <future>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/recovery.h"
#include "sluice/cli/stop_on_signal.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/comm/join.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/tensor_arena.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/stopped.h"
#include "sluice/trainer/train.h"

namespace sluice {
namespace {

bool IsAskedToStop(const Session& session) {
  return StopSignals::reason() || session.stop_request().value_or(kRegroupReason) != kRegroupReason;
}

// A job that was asked to stop must not be restarted, so this turns a restartable error into kCancelled for such a job.
absl::Status Final(const Session& session, const absl::Status& status) {
  return IsRestartable(status) && IsAskedToStop(session) ? absl::CancelledError(status.message()) : status;
}

using Ending = std::function<absl::Status(const absl::Status&)>;

// Ends the process through `end` shortly after the job fails, unless this object is destroyed first.
class ExitOnFailure {
 public:
  ExitOnFailure(Session& session, const Ending& end)
      : subscription_(session.OnFailure([this](const absl::Status& failure) {
          const absl::MutexLock lock(mutex_);
          failure_ = failure;
        })),
        thread_([this, &session, end] {
          const auto woken = [this] { return cancelled_ || !failure_.ok(); };
          absl::ReleasableMutexLock lock(mutex_);
          mutex_.Await(absl::Condition(&woken));
          if (mutex_.AwaitWithTimeout(absl::Condition(&cancelled_), absl::Milliseconds(700))) return;
          const absl::Status failure = failure_;
          lock.Release();
          _exit(Conclude(end(Final(session, failure))));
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

absl::Status InSession(SessionOptions options, const Ending& end, const std::function<absl::Status(Session&)>& body) {
  if (options.launch.rank == 0) SLUICE_RETURN_IF_ERROR(PrepareOutput(options.folder));
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, JoinJob(std::move(options)));
  const ExitOnFailure watchdog(*session, end);
  return Final(*session, body(*session));
}

// Opens the job, and lays it out for the ranks of this generation. Returns nullopt if it has finished without this
// worker.
absl::StatusOr<std::optional<JobSpec>> OpenForGeneration(LoadedConfig config, const Launch& launch,
                                                         JobSpec::Purpose purpose, WorkerRecovery& recovery,
                                                         StopOnSignal& stopper) {
  // The worker waits in the lobby while it opens the data, so that the others do not take it for lost.
  std::promise<absl::StatusOr<std::optional<uint64_t>>> opening;
  std::future<absl::StatusOr<bool>> placed = std::async(
      std::launch::async, [&recovery, &stopper, opened = opening.get_future().share()]() -> absl::StatusOr<bool> {
        if (!recovery.regroups()) return true;
        return recovery.Regroup(
            [&]() -> absl::StatusOr<std::optional<uint64_t>> {
              return opened.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? opened.get()
                                                                                           : std::nullopt;
            },
            std::bind_front(&StopOnSignal::SetSpare, &stopper));
      });
  absl::StatusOr<JobSpec> opened;
  absl::StatusOr<JobSpec> whole = CatchExceptions([&] {
    opened = OpenJob(config, purpose);
    return opened.ok() ? LayOutJob(*opened, config, launch.world_size) : opened;
  });
  if (!whole.ok()) {
    opening.set_value(whole.status());
    return whole.status();
  }
  uint64_t fingerprint = 0;
  for (const auto& [name, value] : SessionOptionsOf(*whole, launch).facts)
    fingerprint = HashText(HashText(fingerprint, name), value);
  opening.set_value(fingerprint);
  SLUICE_ASSIGN_OR_RETURN(const bool has_place, placed.get());
  if (!has_place) return std::nullopt;
  if (recovery.world_size() < launch.world_size) whole = LayOutJob(*opened, config, recovery.world_size());
  if (!whole.ok()) return LayoutRefusal(whole.status());
  return *std::move(whole);
}

}  // namespace

absl::Status AsRank(const JobSpec& job, const Launch& launch, const std::filesystem::path& folder,
                    const std::function<absl::Status(Session&)>& body) {
  SessionOptions options = SessionOptionsOf(job, launch);
  options.folder = folder;
  return InSession(std::move(options), std::identity(), body);
}

absl::Status RunWorker(LoadedConfig config, const LaunchFlags& flags, bool serve,
                       const std::function<absl::Status(JobSpec&, Session&)>& prepare) {
  StopOnSignal stopper(/*restarted=*/InheritedGeneration().value_or(Generation()).number > 1);
  UseTensorArena();
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch(flags));
  WorkerRecovery recovery(config, launch);
  const Ending end = std::bind_front(&WorkerRecovery::End, &recovery);
  absl::StatusOr<std::optional<JobSpec>> opened = OpenForGeneration(
      std::move(config), launch, serve ? JobSpec::Purpose::kServe : JobSpec::Purpose::kTrain, recovery, stopper);
  if (!opened.ok()) return recovery.has_place() ? end(opened.status()) : opened.status();
  std::optional<JobSpec>& job = *opened;
  if (!job) return absl::OkStatus();
  SessionOptions options = SessionOptionsOf(*job, launch);
  recovery.Apply(options);
  return end(InSession(std::move(options), end, [&](Session& session) {
    SLUICE_RETURN_IF_ERROR(recovery.OnJoined(session));
    if (prepare) SLUICE_RETURN_IF_ERROR(prepare(*job, session));
    bool asked = false;
    const Ticker doorman(absl::Milliseconds(100), [&] {
      if (recovery.CanGrow() && !std::exchange(asked, true)) session.RequestStop(kRegroupReason);
    });
    absl::Status outcome =
        stopper.During(session, [&] { return Train(*job, session, JobStart(), [&] { recovery.OnHealthy(); }); });
    if (IsRegrouping(outcome) && IsAskedToStop(session)) PassOnTheStop();
    if ((outcome.ok() || IsStopped(outcome)) && !session.status().ok()) recovery.CloseJob(outcome);
    return outcome;
  }));
}

}  // namespace sluice
