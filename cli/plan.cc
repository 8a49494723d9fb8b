#include "sluice/cli/plan.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/schedule/draw.h"
#include "sluice/trainer/job.h"
#include "sluice/trainer/memory_estimate.h"

namespace sluice {
namespace {

void PrintHeading(std::string_view kind, const Schedule& schedule) {
  std::cout << kind << ": " << Count(schedule.ranks(), "rank") << ", " << Count(schedule.stages(), "stage") << ", "
            << Count(schedule.microbatches, "microbatch") << "\n\n";
}

void PrintTimeline(const CompiledSchedule& compiled) {
  winsize window = {};
  const bool terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0;
  std::cout << DrawTimeline(compiled.schedule, compiled.timeline, terminal && window.ws_col > 0 ? window.ws_col : 120,
                            terminal && std::getenv("NO_COLOR") == nullptr)
            << absl::StrFormat("\nF forward, B backward, . idle. Bubble: %.1f%% of the step.\n",
                               100 * compiled.timeline.BubbleFraction());
}

// In whole-rank microbatch activations.
double PeakMemory(const Schedule& schedule) {
  return 1.0 * std::ranges::max(PeakOutstandingByRank(schedule)) * schedule.ranks() / schedule.stages();
}

absl::StatusOr<CompiledSchedule> CompileFlags(const PlanFlags& flags, std::string_view kind) {
  if (flags.costs.size() != 4 ||
      !std::ranges::all_of(flags.costs, [](double cost) { return cost >= 0 && cost < 1e100; }) ||
      flags.costs[0] + flags.costs[1] + flags.costs[2] == 0) {
    return BadInput("--costs takes four numbers, F,I,W,COMM, none negative and not all of the first three zero");
  }
  SLUICE_ASSIGN_OR_RETURN(const ScheduleFamily family, NamedSchedule(kind, flags.ranks, flags.chunks));
  SLUICE_RETURN_IF_ERROR(family.CheckSize(flags.microbatches));
  const Schedule schedule = family.Make(flags.microbatches);
  const double share = 1.0 * schedule.ranks() / schedule.stages();
  const Costs costs{std::vector(schedule.stages(),
                                Costs::Stage{flags.costs[0] * share, flags.costs[1] * share, flags.costs[2] * share}),
                    flags.costs[3]};
  std::optional<int> cap = flags.max_outstanding;
  while (true) {
    SLUICE_ASSIGN_OR_RETURN(CompiledSchedule compiled, Compile(schedule, costs, cap));
    if (!flags.memory || PeakMemory(compiled.schedule) <= *flags.memory) return compiled;
    // A cap of N per stage never needs more than N, so this ends.
    const int peak = std::ranges::max(PeakOutstandingByStage(compiled.schedule));
    if (peak == 1) return BadInput("--memory must be at least 1");
    cap = static_cast<int>(std::clamp(*flags.memory / share, 1.0, peak - 1.0));
  }
}

}  // namespace

absl::Status PlanSchedule(const PlanFlags& flags, bool csv) {
  const std::string kind = absl::AsciiStrToLower(flags.kind);
  SLUICE_ASSIGN_OR_RETURN(const CompiledSchedule compiled, CompileFlags(flags, kind));
  if (csv) {
    std::cout << ToCsv(compiled.schedule);
    return absl::OkStatus();
  }
  PrintHeading(ResolveScheduleKind(kind), compiled.schedule);
  PrintTimeline(compiled);
  std::cout << absl::StrFormat("Step time: %g. Peak memory: %g microbatches' activations.\n",
                               compiled.timeline.makespan, PeakMemory(compiled.schedule));
  return absl::OkStatus();
}

absl::Status PlanJob(LoadedConfig config, bool csv) {
  SLUICE_ASSIGN_OR_RETURN(const Job job, Job::Resolve(std::move(config), std::nullopt, Job::Purpose::kPlan));
  SLUICE_ASSIGN_OR_RETURN(const CompiledSchedule compiled, job.layout.Compile(job.config.schedule().microbatches()));
  if (csv) {
    std::cout << ToCsv(compiled.schedule);
    return absl::OkStatus();
  }
  PrintHeading(job.config.schedule().kind(), compiled.schedule);
  if (job.world_size() > compiled.schedule.ranks())
    std::cout << job.mesh.Describe() << "\nBelow, a rank is a place in each pipeline group.\n\n";
  const std::vector<double> costs = job.model.LayerCosts();
  const std::vector<int> peaks = PeakOutstandingByStage(compiled.schedule);
  std::cout << "stage  rank   cost  outstanding  layers\n";
  for (int stage = 0; stage < job.layout.stages(); ++stage) {
    const int first = job.layout.FirstLayer(stage);
    const int count = job.layout.split()[stage];
    const double share =
        std::reduce(costs.begin() + first, costs.begin() + first + count) / std::reduce(costs.begin(), costs.end());
    std::cout << absl::StrFormat("%5d  %4d  %4.1f%%  %11d  %d: %s%s\n", stage, job.layout.RankOfStage(stage),
                                 100 * share, peaks[stage], count, job.model.layers[first].name,
                                 count == 1 ? "" : " to " + job.model.layers[first + count - 1].name);
  }
  std::cout << "\n";
  PrintTimeline(compiled);
  std::cout << "\nrank  weights and optimizer  activations  (estimates)\n";
  int rank = 0;
  for (const MemoryEstimate& memory : EstimateMemory(job, compiled.schedule)) {
    std::cout << absl::StrFormat("%4d  %21s  %11s\n", rank++, FormatBytes(memory.parameters),
                                 FormatBytes(memory.activations));
  }
  return absl::OkStatus();
}

}  // namespace sluice
