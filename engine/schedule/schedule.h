// A schedule is data: one list of actions per rank.
#ifndef SLUICE_ENGINE_SCHEDULE_SCHEDULE_H_
#define SLUICE_ENGINE_SCHEDULE_SCHEDULE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sluice {

enum class ActionKind : uint8_t {
  kForward,
  kBackward,    // Both of the next two at once.
  kInputGrad,   // The half of a backward pass that the previous stage waits for.
  kWeightGrad,  // The half that nothing waits for until the optimizer steps.
};

struct Action {
  bool operator==(const Action&) const = default;

  // Whether it gives the previous stage its gradient: B or I.
  bool ComputesInputGrad() const { return kind == ActionKind::kBackward || kind == ActionKind::kInputGrad; }
  // Whether it ends the microbatch's stay at its stage: B or W.
  bool Releases() const { return kind == ActionKind::kBackward || kind == ActionKind::kWeightGrad; }

  // 'F', 'B', 'I' or 'W'.
  char Letter() const;
  // As in PyTorch's CSV: "2I0".
  std::string Code() const;
  // "backward of microbatch 5 on stage 2".
  std::string Describe() const;

  ActionKind kind = ActionKind::kForward;
  int stage = 0;
  int microbatch = 0;
};

struct Schedule {
  int ranks() const { return static_cast<int>(actions.size()); }
  int stages() const { return static_cast<int>(stage_ranks.size()); }

  // The stage whose result `action` takes, and the one that takes its result. None at the ends and for W.
  std::optional<int> Source(const Action& action) const;
  std::optional<int> Destination(const Action& action) const;

  // Numbers the actions densely from 0 to slots(). B shares its slot with I, for which it stands in.
  size_t Slot(const Action& action) const;
  size_t slots() const;
  // The actions that must end before `action` starts. An I among them may be done by a B.
  std::vector<Action> Dependencies(const Action& action) const;

  int microbatches = 0;
  // The rank that holds each stage.
  std::vector<int> stage_ranks;
  // What each rank does, in order.
  std::vector<std::vector<Action>> actions;
};

// A microbatch is outstanding at a stage from its F until its B or W ends. These give the most that are at once: at
// each stage, and over all the stages of each rank.
std::vector<int> PeakOutstandingByStage(const Schedule& schedule);
std::vector<int> PeakOutstandingByRank(const Schedule& schedule);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_SCHEDULE_H_
