#include "sluice/engine/planner/search.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>

#include "sluice/engine/planner/greedy.h"
#include "sluice/engine/planner/split.h"
#include "sluice/engine/schedule/limiter_fit.h"

namespace sluice {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr int kMostRefinements = 400;

double Largest(const std::vector<double>& values) { return std::ranges::max(values); }

// Whether `a` is at least as good as `b`. A plan that fits in memory beats one that does not. Of two that fit the
// faster wins, and of two that do not, the one that needs less memory.
bool Beats(const Plan& a, const Plan& b) {
  if (a.fits != b.fits) return a.fits;
  return a.fits ? a.step_time <= b.step_time : Largest(a.peak_memory) < Largest(b.peak_memory);
}

// The mean makespan over costs perturbed by up to ±10%. Measured costs are slightly wrong, and a schedule that is tuned
// exactly to them then stalls. The three patterns shift time between forward and backward, between the input and the
// weight gradient, and between earlier and later stages. Each is applied with both signs.
double LikelyMakespan(const Schedule& schedule, const Costs& costs) {
  constexpr double kError = 0.1;
  constexpr int kPatterns = 3;
  double sum = 0;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    for (const double error : {kError, -kError}) {
      Costs off = costs;
      for (int index = 0; Costs::Stage& stage : off.stages) {
        const double half = 2 * index++ < schedule.stages() ? error / 2 : -error / 2;
        stage.forward *= 1 + std::array{error, 0.0, half}[pattern];
        stage.input_grad *= 1 + std::array{-error / 2, error, half}[pattern];
        stage.weight_grad *= 1 + std::array{-error / 2, -error, half}[pattern];
      }
      sum += Simulate(schedule, off).value().makespan;
    }
  }
  return sum / (2 * kPatterns);
}

class Search {
 public:
  Search(const ModelProfile& profile, const Placement& placement, int microbatches, const LayoutOptions& options,
         double effort)
      : profile_(profile),
        placement_(placement),
        microbatches_(microbatches),
        options_(options),
        stages_(static_cast<int>(placement.stage_ranks.size())),
        ranks_(std::ranges::max(placement.stage_ranks) + 1),
        limit_(options.memory_limit.value_or(kUnlimited) * (1 + 1e-9)),
        trials_left_(effort / (3.0 * stages_ * microbatches)) {
    for (const auto& [name, family] : placement.families) ready_made_.push_back(family.Make(microbatches));
  }

  std::vector<Plan> Run() {
    const double for_refining = placement_.planned_name.empty() ? 0 : trials_left_ / 2;
    const std::vector<std::vector<int>> splits =
        options_.split.empty()
            ? PromisingSplits(profile_.LayerTimes(), stages_, [&](std::span<const int> split) { return Bound(split); })
            : std::vector<std::vector<int>>{options_.split};
    for (const std::vector<int>& split : splits) {
      if (!best_.empty() && (trials_left_ < for_refining || Bound(split) >= fastest_)) break;
      for (const std::vector<bool>& recompute : RecomputeChoices(split))
        Try({.split = split,
             .recompute = recompute,
             .max_outstanding = options_.max_outstanding,
             .planned_microbatches = microbatches_});
    }
    Refine();
    std::vector<Plan> plans;
    plans.reserve(best_.size());
    for (auto& [index, plan] : best_) plans.push_back(std::move(plan));
    return plans;
  }

 private:
  struct Trial {
    Plan plan;
    GreedyPolicy policy;
  };

  // The memory that each rank needs with `microbatches(stage)` microbatches in flight on each of its stages.
  template <typename Count>
  std::vector<double> Needs(const MemoryCosts& memory, const Count& microbatches) const {
    std::vector<double> needs = memory.fixed;
    std::vector<double> scratch(ranks_);
    for (int stage = 0; stage < stages_; ++stage) {
      const int rank = placement_.stage_ranks[stage];
      needs[rank] += microbatches(stage) * std::max(memory.stages[stage].held, memory.stages[stage].held_for_weights);
      scratch[rank] = std::max(scratch[rank], memory.stages[stage].scratch);
    }
    std::ranges::transform(needs, scratch, needs.begin(), std::plus());
    return needs;
  }

  // A lower bound on the step time with this split: a rank cannot start before the first microbatch reaches it. A split
  // that cannot fit in memory gets a larger value than all that can. The small last term gives the local search a slope
  // where several ranks tie for the longest time.
  double Bound(std::span<const int> split) const {
    const StageCosts costs =
        profile_.CostsOf(placement_.stage_ranks, split, std::vector(stages_, options_.recompute == true));
    std::vector<double> ends(ranks_, -1);
    for (double reached = 0; const Costs::Stage& stage : costs.times.stages) {
      double& end = ends[placement_.stage_ranks[&stage - costs.times.stages.data()]];
      end = (end < 0 ? reached : end) + microbatches_ * (stage.forward + stage.input_grad + stage.weight_grad);
      reached += stage.forward;
    }
    double least = limit_ == kUnlimited ? 0 : kUnlimited;
    for (const bool recompute : {false, true}) {
      if (least == 0 || options_.recompute == !recompute) continue;
      // The least memory is needed with one microbatch in flight and unsplit backward passes.
      MemoryCosts memory = profile_.CostsOf(placement_.stage_ranks, split, std::vector(stages_, recompute)).memory;
      for (MemoryCosts::Stage& stage : memory.stages) stage.held_for_weights = 0;
      least = std::min(least, Largest(Needs(memory, [](int) { return 1; })));
    }
    const double bound =
        Largest(ends) + Largest(costs.steps) +
        1e-6 * std::inner_product(ends.begin(), ends.end(), ends.begin(), 0.0) / (Largest(ends) + 1e-300);
    return least <= limit_ ? bound : 1e200 * (least / limit_);
  }

  // The per-stage activation recomputation settings to try. If the options set `recompute`, that is the only choice.
  // Otherwise the first is no recomputation. If a full pipeline would exceed the memory limit, the others are to
  // recompute on the ranks that exceed it, and on all ranks.
  std::vector<std::vector<bool>> RecomputeChoices(const std::vector<int>& split) const {
    std::vector<std::vector<bool>> choices = {std::vector(stages_, options_.recompute == true)};
    if (options_.recompute) return choices;
    const std::vector<double> needs = Needs(profile_.CostsOf(placement_.stage_ranks, split, {}).memory, [&](int stage) {
      return std::min(microbatches_, (stages_ - stage - 1) * ranks_ / stages_ * (stages_ > ranks_ ? 2 : 1) + 1);
    });
    if (Largest(needs) <= limit_) return choices;
    std::vector<bool> tight(stages_);
    for (int stage = 0; stage < stages_; ++stage) tight[stage] = needs[placement_.stage_ranks[stage]] > limit_;
    choices.push_back(tight);
    if (std::ranges::count(tight, false) > 0) choices.emplace_back(stages_, true);
    return choices;
  }

  void Try(Layout layout) {
    layout.costs = profile_.CostsOf(placement_.stage_ranks, layout.split, layout.recompute);
    for (size_t i = 0; i < ready_made_.size(); ++i) TryReadyMade(i, layout);
    if (placement_.planned_name.empty()) return;
    for (const GreedyPolicy& policy : GreedyPolicy::Seeds()) TryGreedy(layout, policy);
  }

  // Tries a predefined schedule, with the highest `max_outstanding` that fits in memory.
  void TryReadyMade(size_t index, Layout layout) {
    std::tie(layout.name, layout.family) = placement_.families[index];
    const Schedule& schedule = ready_made_[index];
    const auto under = [&](std::optional<int> cap) {
      layout.max_outstanding = cap;
      const Schedule fitted = cap ? FitToLimiter(schedule, *cap, layout.costs.times) : schedule;
      return Record(index, layout, fitted, Simulate(fitted, layout.costs.times).value().makespan).fits;
    };
    if (under(options_.max_outstanding)) return;
    int too_high =
        std::min(options_.max_outstanding.value_or(microbatches_), std::ranges::max(PeakOutstandingByStage(schedule)));
    for (int fitting = 0; too_high - fitting > 1;) {
      const int cap = (fitting + too_high) / 2;
      (under(cap) ? fitting : too_high) = cap;
    }
  }

  void TryGreedy(Layout layout, const GreedyPolicy& policy) {
    // Without a memory limit the greedy scheduler would defer every W to the end, so it always gets one. More memory
    // than this limit does not shorten a step.
    GreedyProblem problem{
        placement_.stage_ranks, layout.costs.times, layout.costs.memory,
        Needs(layout.costs.memory, [&](int) { return options_.memory_limit ? 2 * ranks_ : 1.25 * ranks_; }),
        options_.max_outstanding};
    for (double& limit : problem.limits) limit = std::min(limit, limit_);
    const GreedyResult result = ScheduleGreedily(problem, policy, microbatches_);
    layout.name = placement_.planned_name;
    layout.family = {placement_.stage_ranks, [problem, policy](int microbatches) {
                       return ScheduleGreedily(problem, policy, microbatches).schedule.actions;
                     }};
    Trial trial{Record(ready_made_.size(), layout, result.schedule, result.makespan), policy};
    const auto place = std::ranges::find_if(pool_, [&](const Trial& other) { return Beats(trial.plan, other.plan); });
    pool_.insert(place, std::move(trial));
    if (pool_.size() > kPool) pool_.pop_back();
  }

  // Tries random variations of the best greedy policies so far, drawing from fewer of them as the rounds go on.
  void Refine() {
    std::mt19937 random(1);
    const int rounds = pool_.empty() ? 0 : static_cast<int>(std::min<double>(trials_left_, kMostRefinements));
    for (int round = 0; round < rounds; ++round) {
      const Trial& parent = pool_[random() % std::min(pool_.size(), 1 + (kPool - 1) * (rounds - round) / rounds)];
      TryGreedy(parent.plan.layout, parent.policy.Near(random));
    }
  }

  Plan Record(size_t index, const Layout& layout, const Schedule& schedule, double makespan) {
    trials_left_ -= profile_.measured ? 2 : 1;
    if (profile_.measured) makespan = LikelyMakespan(schedule, layout.costs.times);
    double busy = 0;
    for (const Costs::Stage& stage : layout.costs.times.stages)
      busy += microbatches_ * (stage.forward + stage.input_grad + stage.weight_grad);
    Plan plan{layout, makespan + Largest(layout.costs.steps),
              makespan > 0 ? std::max(0.0, 1 - busy / (ranks_ * makespan)) : 0,
              PeakMemory(schedule, layout.costs.memory)};
    plan.measured = profile_.measured;
    plan.fits = Largest(plan.peak_memory) <= limit_;
    if (plan.fits) fastest_ = std::min(fastest_, plan.step_time);
    if (!best_.contains(index) || !Beats(best_[index], plan)) best_[index] = plan;
    return plan;
  }

  static constexpr size_t kPool = 9;

  const ModelProfile& profile_;
  const Placement& placement_;
  const int microbatches_;
  const LayoutOptions& options_;
  const int stages_;
  const int ranks_;
  const double limit_;
  double trials_left_;
  std::vector<Schedule> ready_made_;
  // The best plan for each index in `placement_.families`. The index after the last is for the generated schedule.
  std::map<size_t, Plan> best_;
  double fastest_ = kUnlimited;
  std::vector<Trial> pool_;
};

}  // namespace

std::vector<Plan> SearchPlacement(const ModelProfile& profile, const Placement& placement, int microbatches,
                                  const LayoutOptions& options, double effort) {
  return Search(profile, placement, microbatches, options, effort).Run();
}

}  // namespace sluice
