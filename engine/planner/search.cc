#include "sluice/engine/planner/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "sluice/engine/planner/greedy.h"
#include "sluice/engine/planner/savings.h"
#include "sluice/engine/planner/split.h"
#include "sluice/engine/schedule/limiter_fit.h"

namespace sluice {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
// Above any time that a plan can take.
constexpr double kCannotFit = 1e200;
constexpr int kMostRefinements = 400;

double Largest(const std::vector<double>& values) { return std::ranges::max(values); }

// Whether `a` is at least as good as `b`. A plan that fits in memory beats one that does not. Of two that fit the
// faster wins, and of two that do not, the one that needs less memory.
bool Beats(const Plan& a, const Plan& b) {
  if (a.fits != b.fits) return a.fits;
  return a.fits ? a.step_time <= b.step_time : Overflow(a) < Overflow(b);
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
      sum += Makespan(schedule, off).value();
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
        chooser_(profile, placement.stage_ranks, options),
        trials_left_(effort / (3.0 * stages_ * microbatches)) {
    for (const auto& [name, family] : placement.families) ready_made_.push_back(family.Make(microbatches));
    for (int stage = 0; stage < stages_; ++stage)
      full_pipeline_.push_back(
          std::min(microbatches, (stages_ - stage - 1) * ranks_ / stages_ * (stages_ > ranks_ ? 2 : 1) + 1));
  }

  std::vector<Plan> Run() {
    const double for_refining = placement_.planned_name.empty() ? 0 : trials_left_ / 2;
    std::vector<std::vector<int>> splits = {options_.split};
    if (options_.split.empty()) {
      std::vector<double> slowdowns;
      slowdowns.reserve(stages_);
      for (const int rank : placement_.stage_ranks)
        slowdowns.push_back(profile_.slowdowns.empty() ? 1 : profile_.slowdowns[rank]);
      splits =
          PromisingSplits(profile_.LayerTimes(), slowdowns, [&](std::span<const int> split) { return Bound(split); });
    }
    for (const std::vector<int>& split : splits) {
      if (!best_.empty() && (trials_left_ < for_refining || Bound(split) >= std::min(fastest_, kCannotFit))) break;
      Try({.split = split, .max_outstanding = options_.max_outstanding, .planned_microbatches = microbatches_});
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

  // Each rank's time for a step, if it never waits after the first microbatch has reached it.
  std::vector<double> Ends(const StageCosts& costs) const {
    std::vector<double> ends(ranks_, -1);
    for (double reached = 0; const Costs::Stage& stage : costs.times.stages) {
      double& end = ends[placement_.stage_ranks[&stage - costs.times.stages.data()]];
      end = (end < 0 ? reached : end) + microbatches_ * (stage.forward + stage.input_grad + stage.weight_grad);
      reached += stage.forward;
    }
    return ends;
  }

  // The memory that each rank needs at the least: with one microbatch in flight, and unsplit backward passes.
  std::vector<double> LeastNeeds(MemoryCosts memory) const {
    for (MemoryCosts::Stage& stage : memory.stages) stage.held_for_weights = 0;
    return Needs(memory, [](int) { return 1; });
  }

  // About the least step time with this split. A rank that is short of memory even with one microbatch in flight pays a
  // share of what all savings cost. A split that cannot fit gets at least kCannotFit. The small last term gives the
  // local search a slope where several ranks tie for the longest time.
  double Bound(std::span<const int> split) const {
    const StageCosts costs = profile_.CostsWith(placement_.stage_ranks, split, chooser_.Least(split, full_pipeline_));
    std::vector<double> ends = Ends(costs);
    const std::vector<double> needs = LeastNeeds(costs.memory);
    const std::vector<double>& limits = chooser_.limits();
    if (!std::ranges::equal(needs, limits, std::less_equal())) {
      const StageCosts saving =
          profile_.CostsWith(placement_.stage_ranks, split, chooser_.Most(split, std::vector(stages_, 1)));
      const std::vector<double> least = LeastNeeds(saving.memory);
      double worst = 0;
      double excess = 0;
      std::vector<double> forwards(ranks_);
      for (int stage = 0; stage < stages_; ++stage)
        forwards[placement_.stage_ranks[stage]] +=
            saving.times.stages[stage].input_grad - costs.times.stages[stage].input_grad;
      for (int rank = 0; rank < ranks_; ++rank) {
        if (needs[rank] <= limits[rank]) continue;
        worst = std::max(worst, least[rank] / limits[rank]);
        excess += std::pow(std::max(0.0, least[rank] / limits[rank] - 1), 2);
        const double short_by = needs[rank] - limits[rank] - saving.offloaded_state[rank] + costs.offloaded_state[rank];
        if (short_by > 0)
          ends[rank] += microbatches_ * forwards[rank] * short_by / (short_by + limits[rank] - least[rank]);
      }
      if (worst > 1) return kCannotFit * (worst + excess);
    }
    return Largest(ends) + Largest(costs.steps) +
           1e-6 * std::inner_product(ends.begin(), ends.end(), ends.begin(), 0.0) / (Largest(ends) + 1e-300);
  }

  Layout With(Layout layout, MemorySavings savings) const {
    layout.costs = profile_.CostsWith(placement_.stage_ranks, layout.split, savings);
    layout.recompute.clear();
    for (const Recomputation& stage : savings.recompute) layout.recompute.push_back(stage.layers > 0);
    layout.savings = std::move(savings);
    return layout;
  }

  void Try(const Layout& given) {
    const Layout layout = With(given, chooser_.Least(given.split, full_pipeline_));
    // The generated schedules try the savings that the fastest predefined one needs.
    std::optional<Plan> fastest;
    for (size_t i = 0; i < ready_made_.size(); ++i) {
      Plan plan = TryReadyMade(i, layout);
      if (!fastest || Beats(plan, *fastest)) fastest = std::move(plan);
    }
    if (placement_.planned_name.empty()) return;
    std::vector<Layout> layouts = {layout};
    if (fastest && fastest->layout.savings != layout.savings) layouts.push_back(With(layout, fastest->layout.savings));
    if (!fastest && !std::ranges::equal(Needs(layout.costs.memory, [&](int stage) { return full_pipeline_[stage]; }),
                                        chooser_.limits(), std::less_equal()))
      layouts.push_back(With(layout, chooser_.Most(layout.split, full_pipeline_)));
    // A very large job can afford only one seed, so one that suits the placement comes first.
    std::vector<GreedyPolicy> seeds = GreedyPolicy::Seeds();
    if (placement_.stage_ranks.back() == 0) std::ranges::reverse(seeds);
    for (const Layout& each : layouts) {
      for (const GreedyPolicy& policy : seeds) {
        if (trials_left_ > 0 || pool_.empty()) TryGreedy(each, policy);
      }
    }
  }

  // Tries a predefined schedule. If it does not fit, tries savings, and the highest `max_outstanding` that fits without
  // and with them. Returns the best result.
  Plan TryReadyMade(size_t index, Layout layout) {
    std::tie(layout.name, layout.family) = placement_.families[index];
    const Schedule& schedule = ready_made_[index];
    std::vector<Plan> tried;
    const auto under = [&](std::optional<int> cap, bool saves) {
      Layout trial = layout;
      trial.max_outstanding = cap;
      std::optional<Schedule> capped;
      if (cap) capped = FitToLimiter(schedule, *cap, trial.costs.times);
      if (saves) {
        trial = With(trial, chooser_.For(layout.split, capped ? *capped : schedule));
        // The order under a cap depends on the times.
        if (cap) capped = FitToLimiter(schedule, *cap, trial.costs.times);
        trials_left_ -= 2;
      }
      const Schedule& fitted = capped ? *capped : schedule;
      return tried.emplace_back(Record(index, trial, fitted, Makespan(fitted, trial.costs.times).value())).fits;
    };
    if (under(options_.max_outstanding, /*saves=*/false)) return tried[0];
    const int most =
        std::min(options_.max_outstanding.value_or(microbatches_), std::ranges::max(PeakOutstandingByStage(schedule)));
    for (const bool saves : {false, true}) {
      if (saves && (!chooser_.has_choice() || under(options_.max_outstanding, saves))) break;
      if (most == 1 || !under(1, saves)) continue;
      for (int fitting = 1, too_high = most; too_high - fitting > 1;) {
        const int cap = (fitting + too_high) / 2;
        (under(cap, saves) ? fitting : too_high) = cap;
      }
    }
    return std::ranges::min(tried, [](const Plan& a, const Plan& b) { return !Beats(b, a); });
  }

  void TryGreedy(Layout layout, const GreedyPolicy& policy) {
    MemoryCosts memory = layout.costs.memory;
    // The scheduler counts what an input gradient leaves from the forward pass on.
    for (MemoryCosts::Stage& stage : memory.stages)
      stage.scratch =
          std::max(stage.scratch, stage.input_grad_scratch - std::max(0.0, stage.held_for_weights - stage.held));
    // Without a memory limit the greedy scheduler would defer every W to the end, so it always gets one. More memory
    // than this limit does not shorten a step.
    GreedyProblem problem{placement_.stage_ranks, layout.costs.times, memory,
                          Needs(memory, [&](int) { return options_.memory_limit ? 2 * ranks_ : 1.25 * ranks_; }),
                          options_.max_outstanding};
    for (int rank = 0; rank < ranks_; ++rank)
      problem.limits[rank] = std::min(problem.limits[rank], chooser_.limits()[rank]);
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
    if (options_.memory_limit || !options_.device_memory.empty())
      plan.memory_limits = options_.memory_limit ? std::vector(ranks_, *options_.memory_limit) : options_.device_memory;
    plan.host_memory = profile_.host_bandwidth == 0
                           ? std::vector<double>(ranks_)
                           : chooser_.HostBytes(layout.costs, PeakOutstandingByStage(schedule));
    plan.fits = std::ranges::equal(plan.peak_memory, chooser_.limits(), std::less_equal()) &&
                Largest(plan.host_memory) <= options_.host_memory.value_or(kUnlimited);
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
  const SavingsChooser chooser_;
  double trials_left_;
  // About how many microbatches each stage has in flight if the pipeline is full.
  std::vector<int> full_pipeline_;
  std::vector<Schedule> ready_made_;
  // The best plan for each index in `placement_.families`. The index after the last is for the generated schedule.
  std::map<size_t, Plan> best_;
  double fastest_ = kUnlimited;
  std::vector<Trial> pool_;
};

}  // namespace

double Overflow(const Plan& plan) {
  double worst = 0;
  for (size_t rank = 0; rank < plan.memory_limits.size(); ++rank)
    worst = std::max(worst, plan.peak_memory[rank] / plan.memory_limits[rank]);
  return worst;
}

std::vector<Plan> SearchPlacement(const ModelProfile& profile, const Placement& placement, int microbatches,
                                  const LayoutOptions& options, double effort) {
  return Search(profile, placement, microbatches, options, effort).Run();
}

}  // namespace sluice
