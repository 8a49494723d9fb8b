#include "sluice/engine/schedule/schedule.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace sluice {
namespace {

// One slot for F, one that B and I share, and one for W.
constexpr size_t kSlotsPerMicrobatch = 3;

std::optional<int> Neighbour(const Schedule& schedule, const Action& action, int offset_if_forward) {
  if (action.kind == ActionKind::kWeightGrad) return std::nullopt;
  const int stage = action.stage + (action.kind == ActionKind::kForward ? offset_if_forward : -offset_if_forward);
  return stage >= 0 && stage < schedule.stages() ? std::optional(stage) : std::nullopt;
}

template <typename GroupOf>
std::vector<int> PeakOutstanding(const Schedule& schedule, int groups, GroupOf group_of) {
  std::vector<int> now(groups);
  std::vector<int> peak(groups);
  for (const std::vector<Action>& list : schedule.actions) {
    for (const Action& action : list) {
      const int group = group_of(action);
      if (action.kind == ActionKind::kForward) peak[group] = std::max(peak[group], ++now[group]);
      if (action.Releases()) --now[group];
    }
  }
  return peak;
}

}  // namespace

char Action::Letter() const { return "FBIW"[static_cast<int>(kind)]; }

std::string Action::Code() const { return absl::StrCat(stage, std::string(1, Letter()), microbatch); }

std::string Action::Describe() const {
  constexpr std::array kNames = {"forward", "backward", "input gradient", "weight gradient"};
  return absl::StrCat(kNames[static_cast<int>(kind)], " of microbatch ", microbatch, " on stage ", stage);
}

std::optional<int> Schedule::Source(const Action& action) const { return Neighbour(*this, action, -1); }

std::optional<int> Schedule::Destination(const Action& action) const { return Neighbour(*this, action, 1); }

size_t Schedule::Slot(const Action& action) const {
  const size_t phase = action.kind == ActionKind::kForward ? 0 : action.ComputesInputGrad() ? 1 : 2;
  return (action.stage * kSlotsPerMicrobatch + phase) * microbatches + action.microbatch;
}

size_t Schedule::slots() const { return stage_ranks.size() * kSlotsPerMicrobatch * microbatches; }

std::vector<Action> Schedule::Dependencies(const Action& action) const {
  std::vector<Action> needed;
  if (action.ComputesInputGrad()) needed.push_back({ActionKind::kForward, action.stage, action.microbatch});
  if (action.kind == ActionKind::kWeightGrad)
    needed.push_back({ActionKind::kInputGrad, action.stage, action.microbatch});
  if (const std::optional<int> source = Source(action)) needed.push_back({action.kind, *source, action.microbatch});
  return needed;
}

std::vector<int> PeakOutstandingByStage(const Schedule& schedule) {
  return PeakOutstanding(schedule, schedule.stages(), [](const Action& action) { return action.stage; });
}

std::vector<int> PeakOutstandingByRank(const Schedule& schedule) {
  return PeakOutstanding(schedule, schedule.ranks(),
                         [&](const Action& action) { return schedule.stage_ranks[action.stage]; });
}

}  // namespace sluice
