#include "sluice/cli/worker.h"

#include <unistd.h>

#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/comm/join.h"
#include "sluice/comm/tensor_arena.h"
#include "sluice/trainer/output.h"
#include "sluice/trainer/train.h"

namespace sluice {
namespace {

// Ends the process shortly after the job fails, unless it is itself destroyed first.
class ExitOnFailure {
 public:
  explicit ExitOnFailure(Session& session)
      : subscription_(session.OnFailure([this](const absl::Status& failure) {
          const absl::MutexLock lock(mutex_);
          failure_ = failure;
        })),
        thread_([this] {
          const auto woken = [this] { return cancelled_ || !failure_.ok(); };
          const absl::MutexLock lock(mutex_, absl::Condition(&woken));
          if (!mutex_.AwaitWithTimeout(absl::Condition(&cancelled_), absl::Milliseconds(700)))
            _exit(Conclude(failure_));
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

}  // namespace

absl::Status AsRank(const Job& job, const Launch& launch, const std::filesystem::path& folder,
                    const std::function<absl::Status(Session&)>& body) {
  if (launch.rank == 0) SLUICE_RETURN_IF_ERROR(PrepareOutput(folder));
  SessionOptions options = job.MakeSessionOptions(launch);
  options.folder = folder;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, JoinJob(std::move(options)));
  const ExitOnFailure watchdog(*session);
  return body(*session);
}

absl::Status RunWorker(LoadedConfig config, const LaunchFlags& flags, bool serve) {
  UseTensorArena();
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch(flags));
  SLUICE_ASSIGN_OR_RETURN(const Job job, Job::Resolve(std::move(config), launch.world_size,
                                                      serve ? Job::Purpose::kServe : Job::Purpose::kTrain));
  return AsRank(job, launch, job.config.output(), [&](Session& session) { return Train(job, session); });
}

}  // namespace sluice
