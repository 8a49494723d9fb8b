#include "sluice/engine/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/planner/search.h"
#include "sluice/engine/planner/split.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {
namespace {

// The search's budget in simulated actions, over all placements. For a small job, kMostTrials sets a lower budget:
// about that many simulations for each placement.
constexpr double kMostEffort = 2e7;
constexpr double kMostTrials = 900;
// More stages per rank gain next to nothing, and each placement takes a few trials whatever the budget.
constexpr int kMostChunks = 8;

double PeakOf(const Plan& plan) { return std::ranges::max(plan.peak_memory); }

absl::StatusOr<std::vector<Placement>> Placements(const LayoutOptions& options, int ranks) {
  if (options.custom_schedule) return {{{options.custom_schedule->stage_ranks, {{"file", *options.custom_schedule}}}}};
  if (options.schedule != "auto" || ranks == 1) {
    const std::string name = options.schedule != "auto" ? options.schedule
                             : options.split.size() > 1 ? "interleaved"
                                                        : "1f1b";
    SLUICE_ASSIGN_OR_RETURN(
        const ScheduleFamily family,
        NamedSchedule(name, ranks,
                      options.schedule == "auto" ? std::max<int>(1, std::ssize(options.split)) : options.chunks));
    return {{{family.stage_ranks, {{name, family}}}}};
  }
  std::vector<Placement> placements;
  const int most = options.split.empty() ? std::min(options.chunks, kMostChunks)
                                         : std::max<int>(1, static_cast<int>(options.split.size()) / ranks);
  for (int chunks = options.split.empty() ? 1 : most; chunks <= most; ++chunks) {
    const size_t first = placements.size();
    const std::string generated = absl::StrCat("auto-generated, ", Count(chunks, "stage"), " per rank");
    placements.push_back({.stage_ranks = LoopedPlacement(ranks, chunks),
                          .planned_name = chunks == 1 ? generated : generated + " (interleaved)"});
    if (chunks > 1)
      placements.push_back({.stage_ranks = ZigzagPlacement(ranks, chunks),
                            .planned_name = generated + (chunks == 2 ? " (V-shaped)" : " (zigzag)")});
    for (const std::string& name : ScheduleNames()) {
      SLUICE_ASSIGN_OR_RETURN(const ScheduleFamily family, NamedSchedule(name, ranks, chunks));
      const auto home = std::ranges::find(placements.begin() + static_cast<ptrdiff_t>(first), placements.end(),
                                          family.stage_ranks, &Placement::stage_ranks);
      if (home == placements.end() || (TakesChunks(name) && chunks == 1)) continue;
      home->families.emplace_back(
          TakesChunks(name) && chunks != kDefaultChunks ? absl::StrCat(name, " with ", chunks, " chunks") : name,
          family);
    }
  }
  return placements;
}

// Returns the placements that the numbers of layers and microbatches allow. If there is none, returns the error of the
// simplest placement.
absl::StatusOr<std::vector<Placement>> UsablePlacements(const LayoutOptions& options, std::optional<int> layers,
                                                        int ranks, int microbatches) {
  if (microbatches < 1 || options.chunks < 1) return BadInput("a schedule needs at least one microbatch and one chunk");
  if (options.max_outstanding.value_or(1) < 1)
    return BadInput("max_outstanding must be at least 1, not ", options.max_outstanding.value_or(1));
  SLUICE_ASSIGN_OR_RETURN(std::vector<Placement> placements, Placements(options, ranks));
  absl::Status first;
  std::erase_if(placements, [&](const Placement& placement) {
    const int stages = static_cast<int>(placement.stage_ranks.size());
    absl::Status status = CheckSplit(layers.value_or(stages), stages, options.split);
    status.Update((options.custom_schedule ? *options.custom_schedule : ScheduleFamily{placement.stage_ranks})
                      .CheckSize(microbatches));
    first.Update(status);
    return !status.ok();
  });
  if (placements.empty()) return first;
  if (options.custom_schedule) {
    const Schedule schedule = options.custom_schedule->Make(microbatches);
    SLUICE_RETURN_IF_ERROR(Compile(schedule, Costs::Unit(schedule.stages())).status());
    if (schedule.ranks() != ranks)
      return BadInput("the schedule is for ", Count(schedule.ranks(), "rank"), ", but the pipeline has ", ranks);
  }
  return placements;
}

template <typename ProfileFor>
std::vector<Plan> Choose(const std::vector<Placement>& placements, int microbatches, const LayoutOptions& options,
                         double thoroughness, const ProfileFor& profile_for) {
  std::vector<Plan> plans;
  for (const Placement& placement : placements) {
    const auto stages = static_cast<double>(placement.stage_ranks.size());
    const double effort = thoroughness * std::min(kMostEffort / static_cast<double>(placements.size()),
                                                  kMostTrials * 3 * stages * microbatches);
    for (Plan& plan : SearchPlacement(profile_for(placement), placement, microbatches, options, effort))
      plans.push_back(std::move(plan));
  }
  // GPipe's memory grows with the number of microbatches, so GPipe is a candidate only under a memory limit.
  const auto barred = [&](const Plan& plan) {
    return !plan.fits || (!options.memory_limit && plan.layout.family.holds_all_microbatches);
  };
  std::ranges::stable_sort(plans, {}, [&](const Plan& plan) {
    return std::tuple(!plan.fits, barred(plan), plan.fits ? plan.step_time : Overflow(plan));
  });
  if (!plans[0].fits) return plans;
  // Of the plans within 1% of the fastest, the one with the least memory wins. Under a memory limit the fastest wins,
  // since the user has said how much memory may be spent.
  const double margin = options.memory_limit ? 1 : 1.01;
  const auto close = std::find_if(plans.begin() + 1, plans.end(), [&](const Plan& plan) {
    return barred(plan) || plan.step_time > plans[0].step_time * margin;
  });
  const auto choice = std::ranges::min_element(plans.begin(), close, {}, PeakOf);
  std::rotate(plans.begin(), choice, choice + 1);
  return plans;
}

}  // namespace

absl::Status CheckFit(const Plan& plan, const LayoutOptions& options, double margin) {
  if (plan.fits) return absl::OkStatus();
  if (Overflow(plan) * (1 + margin) <= 1) {
    return BadInput("offload needs ", FormatBytes(std::ranges::max(plan.host_memory)),
                    " of host memory for a rank, but each has ", FormatBytes(options.host_memory.value_or(0)));
  }
  size_t rank = 0;
  while (plan.peak_memory[rank] / plan.memory_limits[rank] < Overflow(plan)) ++rank;
  const double limit = plan.memory_limits[rank];
  const double peak = plan.peak_memory[rank];
  const auto shown = [&](double amount) {
    return limit > 1e6 || peak > 1e6 ? FormatBytes(amount) : absl::StrCat(amount);
  };
  // The suggested limit is a little over the peak, so that it is still enough after rounding for display.
  return BadInput(options.memory_limit ? "no layout fits the memory limit of " : "no layout fits a rank's memory of ",
                  shown(limit), "; a limit of ", shown(peak * (1 + margin) * (peak > 1e6 ? 1.05 : 1)),
                  " would do, and so may more ranks or smaller microbatches");
}

absl::Status CheckLayoutOptions(const LayoutOptions& options, int layers, int ranks, int microbatches) {
  return UsablePlacements(options, layers, ranks, microbatches).status();
}

absl::StatusOr<std::vector<Plan>> SearchPlans(const ModelProfile& profile, int ranks, int microbatches,
                                              const LayoutOptions& options, double thoroughness) {
  if (!options.device_memory.empty() && std::ssize(options.device_memory) != ranks)
    return BadInput("device_memory needs a size for each of ", Count(ranks, "pipeline rank"));
  if (!std::ranges::all_of(profile.LayerTimes(), [](double time) { return time >= 0 && std::isfinite(time); }))
    return BadInput("a layer's cost must be finite and not negative");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Placement> placements,
                          UsablePlacements(options, static_cast<int>(profile.layers.size()), ranks, microbatches));
  return Choose(placements, microbatches, options, thoroughness,
                [&](const Placement&) -> const ModelProfile& { return profile; });
}

absl::StatusOr<std::vector<Plan>> MakePlans(const ModelProfile& profile, int ranks, int microbatches,
                                            const LayoutOptions& options) {
  SLUICE_ASSIGN_OR_RETURN(std::vector<Plan> plans, SearchPlans(profile, ranks, microbatches, options));
  SLUICE_RETURN_IF_ERROR(CheckFit(plans[0], options, profile.margin));
  return plans;
}

absl::StatusOr<std::vector<Plan>> MakeUniformPlans(const LayerProfile& whole_rank, double transfer, int ranks,
                                                   int microbatches, const LayoutOptions& options) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Placement> placements,
                          UsablePlacements(options, std::nullopt, ranks, microbatches));
  const auto profile_for = [&](const Placement& placement) {
    const double share = ranks / static_cast<double>(placement.stage_ranks.size());
    const LayerProfile stage{whole_rank.forward * share, whole_rank.input_grad * share, whole_rank.weight_grad * share,
                             whole_rank.held * share, whole_rank.held_for_weights * share};
    return ModelProfile{std::vector(placement.stage_ranks.size(), stage), transfer};
  };
  std::vector<Plan> plans = Choose(placements, microbatches, options, 1, profile_for);
  SLUICE_RETURN_IF_ERROR(CheckFit(plans[0], options, 0));
  return plans;
}

}  // namespace sluice
