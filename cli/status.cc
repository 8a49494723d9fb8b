#include "sluice/cli/status.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "sluice/base/host.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/rpc/coordinator/job_status.h"
#include "sluice/trainer/output_folder.h"

namespace sluice {
namespace {

absl::StatusOr<JobFile> FindJob(const std::string& place, const std::vector<std::string>& overrides,
                                const std::string& coordinator) {
  const std::optional<std::string> token = GetEnv(kTokenVariable);
  if (!coordinator.empty() && place.empty()) {
    if (!token) return BadInput("--coordinator needs the job's token in ", kTokenVariable);
    return JobFile{coordinator, *token};
  }
  std::filesystem::path folder = place.empty() ? "." : place;
  std::error_code ignored;
  if (folder.filename() == JobFile::PathIn("")) {
    folder = absolute(folder, ignored).parent_path();
  } else if (!is_directory(folder, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(place, overrides));
    folder = OutputFolderOf(config);
  }
  if (!exists(JobFile::PathIn(folder), ignored) && !ignored)
    return absl::NotFoundError(absl::StrCat("no job is running in ", folder.string(), ": it has no job.json"));
  SLUICE_ASSIGN_OR_RETURN(JobFile job, JobFile::Read(folder));
  if (!coordinator.empty()) job.address = coordinator;
  return job;
}

std::string Doing(const RankStatus& rank) {
  if (!rank.state) return "has not joined";
  if (rank.action.empty()) return "idle";
  return (rank.state == proto::Activity::WORKING ? "" : "waiting for ") + rank.action;
}

void ShowHealth(const std::vector<RankStatus>& ranks, const Generation& generation) {
  std::cout << "\nGeneration " << generation.number << ", after " << Count(generation.failures, "failure")
            << (generation.messages.empty()                              ? "."
                : std::ssize(generation.messages) == generation.failures ? ":"
                                                                         : ". The latest:")
            << "\n";
  for (const std::string& message : generation.messages) std::cout << "  " << Printable(message) << "\n";
  for (int index = 0; const RankStatus& rank : ranks) {
    if (rank.slowdown)
      std::cout << absl::StrFormat("Rank %d is slow: it takes %.1f times as long as usual.\n", index, *rank.slowdown);
    ++index;
  }
}

}  // namespace

absl::Status StopJob(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(const JobFile job, FindJob(place, overrides, flags.coordinator));
  SLUICE_RETURN_IF_ERROR(RequestJobStop(job));
  std::cout << "The job will finish its step and save.\n" << std::flush;
  absl::Status status;
  while ((status = FetchJobStatus(job).status()).ok()) absl::SleepFor(absl::Milliseconds(100));
  if (absl::IsDeadlineExceeded(status)) return status;
  std::cout << "The job has ended. Its output names the checkpoint that it saved, and the command that started it "
               "resumes it.\n";
  return absl::OkStatus();
}

absl::Status ShowStatus(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(const JobFile job, FindJob(place, overrides, flags.coordinator));
  Generation generation;
  SLUICE_ASSIGN_OR_RETURN(const std::vector<RankStatus> ranks, FetchJobStatus(job, generation));
  int width = 4;
  for (const RankStatus& rank : ranks) width = std::max(width, static_cast<int>(rank.host.size()));
  if (!flags.json)
    std::cout << absl::StrFormat("rank  %-*s      pid    step  outstanding      for  action\n", width, "host");
  for (int index = 0; const RankStatus& rank : ranks) {
    const double seconds = absl::ToDoubleSeconds(rank.unchanged_for);
    if (flags.json) {
      std::cout << OrderedJson{{"rank", index++},
                               {"host", rank.host},
                               {"pid", rank.pid},
                               {"step", rank.step},
                               {"state", rank.state ? absl::AsciiStrToLower(proto::Activity::State_Name(*rank.state))
                                                    : "absent"},
                               {"action", rank.action},
                               {"outstanding", rank.outstanding},
                               {"seconds", seconds},
                               {"slowdown", rank.slowdown ? OrderedJson(*rank.slowdown) : OrderedJson()},
                               {"generation", generation.number},
                               {"failures", generation.failures}}
                << "\n";
    } else {
      std::cout << absl::StrFormat("%4d  %-*s  %7d  %6d  %11d  %6.0fs  %s\n", index++, width, rank.host, rank.pid,
                                   rank.step, rank.outstanding, seconds, Doing(rank));
    }
  }
  if (!flags.json) ShowHealth(ranks, generation);
  return absl::OkStatus();
}

}  // namespace sluice
