#include "sluice/engine/schedule/limiter_fit.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <queue>
#include <utility>
#include <vector>

#include "absl/log/check.h"

namespace sluice {
namespace {

class ListScheduler {
 public:
  ListScheduler(const Schedule& schedule, int cap, const Costs& costs)
      : schedule_(schedule),
        cap_(cap),
        costs_(costs),
        lanes_(schedule.ranks()),
        free_at_(schedule.ranks()),
        ends_(schedule.slots(), kNotRun),
        outstanding_(schedule.stages()) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      for (size_t position = 0; position < schedule.actions[rank].size(); ++position) {
        const Action& action = schedule.actions[rank][position];
        lanes_[rank][schedule.Slot(action) / schedule.microbatches].push_back(position);
      }
      wake_ups_.emplace(0, rank);
    }
  }

  Schedule Run() {
    Schedule fitted = schedule_;
    for (std::vector<Action>& list : fitted.actions) list.clear();
    while (!wake_ups_.empty()) {
      const auto [now, rank] = wake_ups_.top();
      wake_ups_.pop();
      Lane* lane = now < free_at_[rank] ? nullptr : Choose(rank, now);
      if (lane == nullptr) continue;
      const Action& action = schedule_.actions[rank][lane->front()];
      lane->pop_front();
      fitted.actions[rank].push_back(action);
      Start(rank, action, now);
    }
    return fitted;
  }

 private:
  static constexpr double kNotRun = -1;
  // The list positions of one stage's remaining forwards, input gradients or weight gradients, in microbatch order.
  using Lane = std::deque<size_t>;
  // A time and a rank.
  using WakeUp = std::pair<double, int>;

  bool CanStart(const Action& action, double now) const {
    if (action.kind == ActionKind::kForward && outstanding_[action.stage] == cap_) return false;
    // A B also accumulates weight gradients, so it may not overtake a W of the microbatch before it.
    if (action.Releases() && action.microbatch != released_[action.stage]) return false;
    return std::ranges::all_of(schedule_.Dependencies(action), [&](const Action& needed) {
      const double end = ends_[schedule_.Slot(needed)];
      return end != kNotRun && end + costs_.Delay(schedule_, needed, action) <= now;
    });
  }

  Lane* Choose(int rank, double now) {
    Lane* best = nullptr;
    for (auto& [key, lane] : lanes_[rank]) {
      if (lane.empty() || (best != nullptr && best->front() < lane.front())) continue;
      if (CanStart(schedule_.actions[rank][lane.front()], now)) best = &lane;
    }
    return best;
  }

  void Start(int rank, const Action& action, double now) {
    const double end = now + costs_.Of(action);
    free_at_[rank] = ends_[schedule_.Slot(action)] = end;
    if (action.kind == ActionKind::kForward) ++outstanding_[action.stage];
    if (action.Releases()) {
      --outstanding_[action.stage];
      ++released_[action.stage];
    }
    wake_ups_.emplace(end, rank);
    if (const std::optional<int> stage = schedule_.Destination(action)) {
      const Action consumer{action.kind, *stage, action.microbatch};
      wake_ups_.emplace(end + costs_.Delay(schedule_, action, consumer), schedule_.stage_ranks[*stage]);
    }
  }

  const Schedule& schedule_;
  const int cap_;
  const Costs& costs_;
  std::vector<std::map<size_t, Lane>> lanes_;
  std::vector<double> free_at_;
  std::vector<double> ends_;
  std::vector<int> outstanding_;
  std::vector<int> released_ = std::vector<int>(outstanding_.size());
  std::priority_queue<WakeUp, std::vector<WakeUp>, std::greater<>> wake_ups_;
};

}  // namespace

Schedule FitToLimiter(const Schedule& schedule, int max_outstanding, const Costs& costs) {
  CHECK_GE(max_outstanding, 1);
  if (std::ranges::max(PeakOutstandingByStage(schedule)) <= max_outstanding) return schedule;
  return ListScheduler(schedule, max_outstanding, costs).Run();
}

}  // namespace sluice
