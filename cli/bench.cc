#include "sluice/cli/bench.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_join.h"
#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/comm/collectives/trials.h"
#include "sluice/comm/join.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"

namespace sluice {
namespace {

struct Plan {
  at::DeviceType device;
  std::vector<std::string> operations;
  std::vector<int64_t> sizes;
};

absl::StatusOr<Plan> MakePlan(const BenchFlags& flags) {
  const absl::StatusOr<at::DeviceType> device = ChooseDeviceType(flags.device);
  if (!device.ok()) return BadInput("--device ", device.status().message());
  const std::vector<std::string> known = TrialOperations();
  Plan plan{*device, flags.operations.empty() ? known : flags.operations};
  for (const std::string& name : plan.operations) {
    if (std::ranges::count(known, name) == 0)
      return BadInput("--operations has no \"", name, "\"; ", Suggest(name, known));
  }
  for (const std::string& text : flags.sizes) {
    const std::optional<int64_t> bytes = ParseBytes(text);
    if (!bytes) return BadInput("--sizes takes sizes such as 1KiB or 64MiB, not \"", text, "\"");
    plan.sizes.push_back(*bytes);
  }
  return plan;
}

absl::Status StartRanks(const BenchFlags& flags, const Plan& plan, const std::string& folder) {
  std::vector<std::string> arguments = {"bench",
                                        "comm",
                                        "--folder=" + folder,
                                        "--device=" + flags.device,
                                        "--sizes=" + absl::StrJoin(plan.sizes, ","),
                                        "--operations=" + absl::StrJoin(plan.operations, ",")};
  if (!flags.interface.empty()) arguments.push_back("--interface=" + flags.interface);
  if (flags.pairs) arguments.emplace_back("--pairs");
  if (flags.json) arguments.emplace_back("--json");
  return Supervise(arguments, flags.ranks.value_or(std::max(2, DeviceCount(plan.device))));
}

void Print(const std::vector<CommProfile::Row>& rows, bool json) {
  if (!json) std::cout << FormatProfile(rows) << "All values were right.\n";
  for (size_t i = 0; json && i < rows.size(); ++i) {
    const CommProfile::Row& row = rows[i];
    std::cout << OrderedJson{{"operation", row.operation},
                             {"ranks", row.ranks},
                             {"bytes", row.bytes},
                             {"calls", row.calls},
                             {"microseconds", absl::ToDoubleMicroseconds(row.time / row.calls)}}
              << "\n";
  }
}

// Returns the `ends` of BenchmarkCollective() for each trial of `operation`: for a transfer, every pair of `ranks`.
std::vector<std::optional<std::pair<int, int>>> EndsOf(const std::string& operation, int ranks) {
  std::vector<std::optional<std::pair<int, int>>> all;
  for (int near = 0; operation == "transfer" && near < ranks; ++near) {
    for (int far = near + 1; far < ranks; ++far) all.emplace_back(std::pair(near, far));
  }
  if (all.empty()) all.emplace_back();
  return all;
}

absl::Status RunRank(const BenchFlags& flags, const Plan& plan, const Launch& launch) {
  const SessionOptions options{.launch = launch,
                               .folder = flags.folder.empty() ? "." : flags.folder,
                               .interface = flags.interface,
                               .facts = {{"--sizes", absl::StrJoin(plan.sizes, ",")},
                                         {"--operations", absl::StrJoin(plan.operations, ",")},
                                         {"--pairs", flags.pairs ? "given" : ""},
                                         {"--device", c10::DeviceTypeName(plan.device)}}};
  if (launch.rank == 0) SLUICE_RETURN_IF_ERROR(CreateFolder(options.folder));
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, JoinJob(options));
  SLUICE_RETURN_IF_ERROR(TakeCores(*session, plan.device, std::nullopt));
  const absl::StatusOr<std::unique_ptr<Group>> group =
      Group::Open(*session, DeviceOfRank(plan.device, session->local_rank()));
  if (!group.ok()) return session->Fail(group.status());
  std::vector<CommProfile::Row> rows;
  for (const std::string& operation : plan.operations) {
    for (const int64_t bytes : plan.sizes) {
      session->Work(absl::StrCat("the trial of ", operation, " with ", FormatBytes(static_cast<double>(bytes))));
      for (const auto& ends : EndsOf(operation, flags.pairs ? launch.world_size : 0)) {
        const absl::StatusOr<CommProfile::Row> row = BenchmarkCollective(**group, operation, bytes, ends);
        if (!row.ok()) return session->Fail(row.status());
        rows.push_back(*row);
      }
    }
  }
  SLUICE_RETURN_IF_ERROR(session->Leave());
  if (launch.rank == 0) Print(rows, flags.json);
  return absl::OkStatus();
}

}  // namespace

absl::Status BenchComm(const BenchFlags& flags, const LaunchFlags& launch_flags) {
  SLUICE_ASSIGN_OR_RETURN(const Plan plan, MakePlan(flags));
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch(launch_flags));
  if (launch.world_size == 1) return InScratchFolder(std::bind_front(StartRanks, flags, plan));
  if (flags.ranks)
    return BadInput("--ranks starts workers itself, but this process is already one of ", launch.world_size);
  return RunRank(flags, plan, launch);
}

}  // namespace sluice
