#include "sluice/cli/recovery.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/child.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/stopped.h"

namespace sluice {
namespace {

// Keeps a worker on its GPU when a lower rank of its host has gone.
constexpr char kLocalRankVariable[] = "SLUICE_LOCAL_RANK";

SessionOptions OptionsOf(const LoadedConfig& config, Launch launch) {
  if (int local = 0; !launch.local_rank && absl::SimpleAtoi(GetEnv(kLocalRankVariable).value_or(""), &local))
    launch.local_rank = local;
  SessionOptions options = NetworkOptionsOf(config.values, launch);
  options.folder = OutputFolderOf(config);
  return options;
}

}  // namespace

std::optional<Generation> InheritedGeneration() { return Generation::Parse(GetEnv(kGenerationVariable).value_or("")); }

WorkerRecovery::WorkerRecovery(const LoadedConfig& config, Launch launch)
    : config_(config.values),
      options_(OptionsOf(config, std::move(launch))),
      folder_(options_.folder),
      supervised_(GetEnv(kReportPipeVariable) || GetEnv("TORCHELASTIC_RUN_ID")),
      inherited_descriptors_(InheritableDescriptors()),
      inherited_(InheritedGeneration()),
      generation_(inherited_.value_or(Generation())) {
  sched_getaffinity(0, sizeof(cores_), &cores_);
  if (supervised_) return;
  // Read first, so that a generation that is claimed from now on supersedes the launcher's.
  const int64_t newest = folder_.Newest();
  regroups_ = inherited_ || HasLiveGeneration(folder_, options_.timeouts);
  if (!regroups_) generation_.number = newest + 1;
}

absl::StatusOr<bool> WorkerRecovery::Regroup(std::function<absl::StatusOr<std::optional<uint64_t>>()> fingerprint,
                                             std::function<void(bool)> on_wait) {
  const proto::FailureConfig& failure = config_.failure();
  const proto::ParallelConfig& parallel = config_.parallel();
  // By default nothing says that anyone will replace a lost worker, so the others do not wait long for that.
  const bool expects_workers = failure.has_max_restarts() || failure.has_min_ranks();
  SLUICE_ASSIGN_OR_RETURN(
      place_,
      sluice::Regroup(
          {.session = options_,
           .proposal = inherited_,
           .least_ranks = failure.has_min_ranks() ? failure.min_ranks() : options_.launch.world_size,
           .multiple = (parallel.has_data() ? parallel.data() : std::max(1, parallel.expert())) * parallel.tensor(),
           .patience = expects_workers ? options_.timeouts.rendezvous : ReplacementWait(options_.timeouts),
           .fingerprint = std::move(fingerprint),
           .on_wait = std::move(on_wait)}));
  if (place_ == nullptr) return false;
  shares_folder_ = true;
  generation_ = place_->generation();
  return true;
}

void WorkerRecovery::Apply(SessionOptions& options) {
  options.launch = options_.launch;
  options.generation = generation_;
  if (place_ != nullptr) place_->Apply(options);
  if (!supervised_) options.superseded = [this] { return IsSuperseded(); };
  options.restarts = [this] {
    return (supervised_ ? inherited_.has_value() : shares_folder_.load()) && HasRestartsLeft();
  };
}

absl::Status WorkerRecovery::OnJoined(Session& session) {
  local_rank_ = session.local_rank();
  if (supervised_ || shares_folder_) return absl::OkStatus();
  const std::filesystem::path& folder = options_.folder;
  const JobFile file = IsListed(JobFile::PathIn(folder)) ? JobFile::Read(folder).value_or(JobFile()) : JobFile();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> seen, session.AllGather(file.address));
  shares_folder_ = !seen[0].empty() && std::ranges::count(seen, seen[0]) == session.world_size();
  if (shares_folder_ || !config_.failure().has_min_ranks()) return absl::OkStatus();
  return session.Fail(BadInput("failure.min_ranks needs an output folder that all ranks share"));
}

void WorkerRecovery::OnHealthy() {
  if (!healthy_.exchange(true)) ReportHealthy();
}

void WorkerRecovery::CloseJob(const absl::Status& outcome) const {
  if (supervised_ || !shares_folder_) return;
  const Generation next = generation_.Next(absl::OkStatus(), /*was_healthy=*/false);
  if (folder_.TryToClaim({next}).ok()) folder_.WriteEnd(next.number, outcome);
}

// The launcher's generation has not claimed its number, so workers of an earlier one may.
bool WorkerRecovery::IsSuperseded() const { return folder_.Newest() >= generation_.number + (has_place() ? 1 : 0); }

bool WorkerRecovery::HasRestartsLeft() const {
  return (healthy_ ? 0 : generation_.restarts) < config_.failure().max_restarts();
}

absl::Status WorkerRecovery::End(const absl::Status& outcome) {
  if (supervised_) return outcome;
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  if (IsRegrouping(outcome)) return Restart(generation_.Next(absl::OkStatus(), healthy_));
  Generation next = generation_.Next(outcome, healthy_);
  // A generation that stood still while this worker started was taken for dead, and its coordinator refuses the worker.
  const bool missed = absl::IsInvalidArgument(outcome) && !has_place() && local_rank_ < 0 &&
                      HasLiveGeneration(folder_, options_.timeouts);
  // A worker that has been left behind joins the newest generation, and does not end it by claiming another.
  if (missed || IsSuperseded()) next.number = std::min(next.number, folder_.Newest());
  const int ranks = world_size();
  const int limit = config_.failure().max_restarts();
  std::string plan;
  if (ranks < options_.launch.world_size && NeedsMoreRanks(outcome)) {
    next.too_few_ranks = ranks;
    plan = absl::StrCat("waiting for more than ", Count(ranks, "rank"));
  } else if (IsRestartable(outcome) && shares_folder_ && HasRestartsLeft()) {
    plan = absl::StrCat("restart ", next.restarts, " of ", limit);
  } else if (limit > 0 && (missed || (IsRestartable(outcome) && IsSuperseded()))) {
    plan = "joining the other workers";
  } else {
    if (place_ != nullptr) folder_.WriteEnd(generation_.number, outcome);
    return outcome;
  }
  std::cerr << absl::StrCat("sluice: ", Printable(outcome.message()), "; ", plan, "\n");
  return Restart(next);
}

absl::Status WorkerRecovery::Restart(const Generation& next) {
  SLUICE_ASSIGN_OR_RETURN(const std::string line, ReadFile("/proc/self/cmdline", size_t{1} << 24));
  std::vector<std::string> arguments = absl::StrSplit(line, '\0');
  arguments.pop_back();
  std::map<std::string, std::string> variables = {{kGenerationVariable, next.ToText()},
                                                  {kStartVariable, absl::StrCat(absl::ToUnixMillis(JobStart()))}};
  if (local_rank_ >= 0) variables[kLocalRankVariable] = absl::StrCat(local_rank_.load());
  std::cout.flush();
  sched_setaffinity(0, sizeof(cores_), &cores_);
  // Libraries leave sockets and devices open across an exec.
  for (const int descriptor : InheritableDescriptors()) {
    if (std::ranges::count(inherited_descriptors_, descriptor) == 0) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  return ReplaceProcess(OwnProgram(), std::move(arguments), variables);
}

}  // namespace sluice
