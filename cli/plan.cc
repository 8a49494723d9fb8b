#include "sluice/cli/plan.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/engine/schedule/formats/draw.h"
#include "sluice/runtime/tensor_arena.h"
#include "sluice/trainer/planning/forecast.h"
#include "sluice/trainer/report/forecast_report.h"
#include "sluice/trainer/report/plan_report.h"

namespace sluice {
namespace {

// Formats a plan's times and memory sizes.
struct Units {
  std::function<std::string(double)> time;
  std::function<std::string(double)> memory;
};

void PrintCandidates(const std::vector<Plan>& plans, const Units& units) {
  int width = 0;
  for (const Plan& plan : plans) width = std::max(width, static_cast<int>(plan.layout.name.size()));
  std::cout << absl::StrFormat("\n  %-*s %10s %7s  %s\n", width + 4, "schedule", "step time", "bubble",
                               "peak memory by rank");
  for (const Plan& plan : plans) {
    std::vector<std::string> peaks;
    // With many ranks, show only the first rank's peak, the last rank's and the largest.
    if (plan.peak_memory.size() > 6) {
      peaks = {units.memory(plan.peak_memory.front()), "...",
               absl::StrCat(units.memory(plan.peak_memory.back()), "; at most ",
                            units.memory(std::ranges::max(plan.peak_memory)))};
    } else {
      std::ranges::transform(plan.peak_memory, std::back_inserter(peaks), units.memory);
    }
    std::cout << absl::StrFormat("%c %-*s %10s %6.1f%%  %s%s\n", &plan == &plans.front() ? '*' : ' ', width + 4,
                                 plan.layout.name, units.time(plan.step_time), 100 * plan.bubble,
                                 absl::StrJoin(peaks, ", "), plan.fits ? "" : " (does not fit)");
  }
}

// Prints the chosen plan, which is the first, and the table of candidates. `job` is null for a schedule without a
// model. The timeline and the candidates are left out unless `in_full` is set.
absl::Status Show(const std::vector<Plan>& plans, int microbatches, const JobSpec* job, const Units& units,
                  const PlanOutput& output, bool in_full = true) {
  const Layout& layout = plans[0].layout;
  SLUICE_ASSIGN_OR_RETURN(const CompiledSchedule compiled, layout.Compile(microbatches));
  const std::string heading = PlanHeading(layout, compiled.schedule);
  if (!output.svg.empty()) {
    const absl::Status written =
        WriteFileAtomically(output.svg, DrawSvg(compiled.schedule, compiled.timeline, heading));
    if (!written.ok()) return BadInput(written.message());
  }
  if (output.csv) std::cout << ToCsv(compiled.schedule);
  if (output.csv || output.json) return absl::OkStatus();
  std::cout << heading << "\n\n";
  if (job != nullptr && job->mesh.world_size() > compiled.schedule.ranks())
    std::cout << (in_full ? job->mesh.Describe() + "\n" : "")
              << "Below, ranks are counted within one pipeline group.\n\n";
  if (job != nullptr) std::cout << DescribeStages(layout, compiled.schedule, job->task.model);
  if (!in_full) return absl::OkStatus();
  std::cout << (job != nullptr ? "\n" : "");
  winsize window = {};
  const bool terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0;
  std::cout << DrawTimeline(compiled.schedule, compiled.timeline, terminal && window.ws_col > 0 ? window.ws_col : 120,
                            terminal && std::getenv("NO_COLOR") == nullptr)
            << kTimelineLegend;
  PrintCandidates(plans, units);
  if (job == nullptr) std::cout << "Times are in the unit of --costs, and memory is in microbatches of activations.\n";
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanSchedule(const PlanFlags& flags, const PlanOutput& output) {
  const std::vector<double>& costs = flags.costs;
  if (costs.size() != 4 || !std::ranges::all_of(costs, [](double cost) { return cost >= 0 && cost < 1e100; }) ||
      costs[0] + costs[1] + costs[2] == 0) {
    return BadInput("--costs takes four numbers, F,I,W,COMM, none negative and not all of the first three zero");
  }
  const LayoutOptions options{.schedule = absl::AsciiStrToLower(flags.kind),
                              .chunks = flags.chunks,
                              .max_outstanding = flags.max_outstanding,
                              .recompute = false,
                              .memory_limit = flags.memory};
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Plan> plans,
                          MakeUniformPlans({costs[0], costs[1], costs[2], 1, flags.held_until_w}, costs[3], flags.ranks,
                                           flags.microbatches, options));
  const auto plain = [](double value) { return absl::StrFormat("%.6g", value); };
  return Show(plans, flags.microbatches, nullptr,
              {plain, [](double value) { return absl::StrFormat("%.6g", std::round(100 * value) / 100); }}, output);
}

absl::Status PlanJob(const LoadedConfig& config, const std::optional<std::string>& devices, const PlanOutput& output) {
  // Allocate tensors as a worker does, so that the layers' times match a worker's.
  UseTensorArena();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Card> cards, devices ? ParseDevices(*devices) : std::vector<Card>());
  SLUICE_ASSIGN_OR_RETURN(const Forecast forecast, ForecastJob(config, cards));
  const JobSpec& job = forecast.job;
  for (const std::string& warning : job.task.warnings) Warn(warning);
  const bool fits = forecast.plan().fits;
  const std::vector<std::string> changes = fits ? std::vector<std::string>() : ChangesThatFit(config, cards, forecast);
  if (fits) {
    SLUICE_RETURN_IF_ERROR(Show(forecast.plans, job.config.schedule().microbatches(), &job,
                                {[](double time) { return absl::StrFormat("%.1f ms", time); }, FormatBytes}, output,
                                /*in_full=*/!devices));
  }
  if (output.json) std::cout << ForecastToJson(forecast, changes);
  if (!output.json && !output.csv) std::cout << (fits ? "\n" : "") << DescribeForecast(forecast, changes);
  std::cout.flush();
  return CheckFit(forecast.plan(), job.layout, forecast.profile.margin);
}

}  // namespace sluice
