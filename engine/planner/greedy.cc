#include "sluice/engine/planner/greedy.h"

#include <algorithm>
#include <array>
#include <limits>
#include <queue>

namespace sluice {
namespace {

using enum ActionKind;

constexpr double kNever = std::numeric_limits<double>::infinity();

struct Setting {
  double GreedyPolicy::* field;
  double low;
  double high;
};

constexpr std::array<Setting, 9> kSettings = {{{&GreedyPolicy::opening, 0, 3},
                                               {&GreedyPolicy::closing, 0, 2},
                                               {&GreedyPolicy::head_start, 0.7, 2},
                                               {&GreedyPolicy::spacing, 0.2, 4},
                                               {&GreedyPolicy::forward_bias, -1, 3},
                                               {&GreedyPolicy::depth, 0.4, 1.6},
                                               {&GreedyPolicy::slack, 0, 4},
                                               {&GreedyPolicy::patience, 0, 0.5},
                                               {&GreedyPolicy::weight_patience, 0, 1}}};

// A uniform random number in [0, 1). The standard library's distributions may differ between builds, and all ranks must
// make the same plan.
double Draw(std::mt19937& random) { return static_cast<double>(random()) * 0x1p-32; }

class Scheduler {
 public:
  Scheduler(const GreedyProblem& problem, const GreedyPolicy& policy, int microbatches)
      : problem_(problem),
        policy_(policy),
        result_{{microbatches, problem.stage_ranks, std::vector<std::vector<Action>>(problem.limits.size())}},
        stages_(problem.stage_ranks.size()),
        ranks_(problem.limits.size()) {
    const int count = static_cast<int>(stages_.size());
    chunks_ = static_cast<double>(count) / static_cast<double>(ranks_.size());
    for (int index = 0; index < count; ++index) {
      Stage& stage = stages_[index];
      stage.arrivals.fill(std::vector(microbatches, kNever));
      stage.ahead = std::max(1, static_cast<int>(policy.depth * 2 * (count - index) / chunks_ + policy.slack));
      Rank& rank = ranks_[problem.stage_ranks[index]];
      rank.stages.push_back(index);
      rank.scratch = std::max(rank.scratch, problem.memory.stages[index].scratch);
    }
    std::ranges::fill(stages_[0].arrivals[0], 0);
    wake_ups_.emplace(0, problem.stage_ranks[0]);
  }

  GreedyResult Run() {
    while (!wake_ups_.empty()) {
      const auto [now, rank] = wake_ups_.top();
      wake_ups_.pop();
      if (now < ranks_[rank].free_at) continue;
      if (const std::optional<Action> action = Choose(rank, now)) Start(rank, *action, now);
    }
    return std::move(result_);
  }

 private:
  struct Stage {
    // When the input of each F ([0]) and of each I ([1]) arrives, by microbatch.
    std::array<std::vector<double>, 2> arrivals;
    int forwards = 0;
    int inputs = 0;
    int weights = 0;
    int ahead = 1;
  };

  struct Rank {
    std::vector<int> stages;
    double scratch = 0;
    double free_at = 0;
  };

  struct Option {
    Action action;
    double arrival = kNever;
    // The lower, the more urgent.
    double key = kNever;
  };

  // The memory that stage `index` would hold after `more_forwards` more F, or that it reserves for its next microbatch.
  // Memory that an I may add is counted from the F on.
  double Charge(int index, int more_forwards) const {
    const Stage& stage = stages_[index];
    const MemoryCosts::Stage& memory = problem_.memory.stages[index];
    const double slot = std::max(memory.held, memory.held_for_weights);
    const double held = (stage.forwards + more_forwards - stage.inputs) * slot +
                        (stage.inputs - stage.weights) * memory.held_for_weights;
    return stage.forwards < result_.schedule.microbatches ? std::max(held, slot) : held;
  }

  bool HasRoom(int rank, int index) const {
    const int outstanding = stages_[index].forwards - stages_[index].weights;
    if (outstanding == 0) return true;
    double total = problem_.memory.fixed[rank] + ranks_[rank].scratch;
    for (const int other : ranks_[rank].stages) total += Charge(other, other == index ? 1 : 0);
    return outstanding != problem_.max_outstanding && total <= problem_.limits[rank] * (1 + 1e-12);
  }

  // The next F of stage `index` if `forward`, and otherwise its next I.
  Option NextOf(int index, bool forward) const {
    const Stage& stage = stages_[index];
    const int microbatch = forward ? stage.forwards : stage.inputs;
    if (microbatch == result_.schedule.microbatches ||
        (forward && microbatch - stage.inputs >=
                        (stage.inputs == 0 ? std::max(1.0, stage.ahead * policy_.head_start) : stage.ahead)))
      return {};
    const int ranks = static_cast<int>(ranks_.size());
    const double place = microbatch + (policy_.opening - 1) * std::min(microbatch, ranks) +
                         (policy_.closing - 1) * std::max(0, microbatch + ranks - result_.schedule.microbatches);
    const double trip =
        forward ? index - policy_.forward_bias * chunks_ : 2 * static_cast<double>(stages_.size()) - 1 - index;
    return {{forward ? kForward : kInputGrad, index, microbatch},
            stage.arrivals[forward ? 0 : 1][microbatch],
            place * policy_.spacing * chunks_ + trip};
  }

  std::optional<Action> Choose(int rank, double now) {
    Option ready;
    double cramped = kNever;
    std::optional<Action> weight;
    coming_.clear();
    for (const int index : ranks_[rank].stages) {
      const Stage& stage = stages_[index];
      if (stage.weights < stage.inputs && (!weight || stage.weights <= weight->microbatch))
        weight = {kWeightGrad, index, stage.weights};
      for (const bool forward : {true, false}) {
        const Option option = NextOf(index, forward);
        if (option.arrival == kNever) continue;
        if (forward && !HasRoom(rank, index)) {
          cramped = std::min(cramped, option.key);
        } else if (option.arrival > now) {
          coming_.push_back(option);
        } else if (option.key < ready.key) {
          ready = option;
        }
      }
    }
    if (weight && cramped < ready.key) return weight;
    const std::optional<Action> choice = ready.key == kNever ? weight : ready.action;
    if (!choice) return choice;
    const double wait =
        problem_.costs.Of(*choice) * (choice->kind == kWeightGrad ? policy_.weight_patience : policy_.patience);
    const bool waits = std::ranges::any_of(
        coming_, [&](const Option& option) { return option.key < ready.key && option.arrival < now + wait; });
    return waits ? std::nullopt : choice;
  }

  void Start(int rank, const Action& action, double now) {
    const Schedule& schedule = result_.schedule;
    const double end = ranks_[rank].free_at = now + problem_.costs.Of(action);
    result_.makespan = std::max(result_.makespan, end);
    wake_ups_.emplace(end, rank);
    Stage& stage = stages_[action.stage];
    ++(action.kind == kForward ? stage.forwards : action.kind == kInputGrad ? stage.inputs : stage.weights);
    if (const std::optional<int> next = schedule.Destination(action)) {
      const double arrival = end + problem_.costs.Delay(schedule, action, {action.kind, *next});
      stages_[*next].arrivals[action.kind == kForward ? 0 : 1][action.microbatch] = arrival;
      wake_ups_.emplace(arrival, schedule.stage_ranks[*next]);
    } else if (action.kind == kForward) {
      stage.arrivals[1][action.microbatch] = end;
    }

    std::vector<Action>& list = result_.schedule.actions[rank];
    const bool awaited = action.stage > 0 && schedule.stage_ranks[action.stage - 1] != rank;
    if (action.kind == kWeightGrad && !awaited && list.back() == Action{kInputGrad, action.stage, action.microbatch}) {
      list.back().kind = kBackward;
    } else {
      list.push_back(action);
    }
  }

  // A time and a rank.
  using WakeUp = std::pair<double, int>;

  const GreedyProblem& problem_;
  const GreedyPolicy& policy_;
  GreedyResult result_;
  double chunks_;
  std::vector<Stage> stages_;
  std::vector<Rank> ranks_;
  std::vector<Option> coming_;
  std::priority_queue<WakeUp, std::vector<WakeUp>, std::greater<>> wake_ups_;
};

}  // namespace

std::vector<GreedyPolicy> GreedyPolicy::Seeds() {
  return {{1.7, 2, 0.35, 1, 1.4, 2.8, 1.5, 0.2, 0.2},
          {1, 1, 0.9, -0.5, 1.1, 0, 1.3, 0.1, 0.4},
          {1.4, 2, 0.6, 0, 0.75, 3.3, 1, 0.3, 0.25},
          {1.1, 1, 1, 0.8, 0.9, 3.8, 1, 0.4, 0.5}};
}

GreedyPolicy GreedyPolicy::Near(std::mt19937& random) const {
  GreedyPolicy policy = *this;
  for (int i = 0; i < 2; ++i) {
    const auto& [field, low, high] = kSettings[random() % kSettings.size()];
    policy.*field = std::clamp(policy.*field + (high - low) * (Draw(random) - 0.5) / 2, low, high);
  }
  return policy;
}

GreedyResult ScheduleGreedily(const GreedyProblem& problem, const GreedyPolicy& policy, int microbatches) {
  return Scheduler(problem, policy, microbatches).Run();
}

}  // namespace sluice
