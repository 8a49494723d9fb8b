// A pipeline schedule as data: one list of actions per rank. Comments name the kinds of action by letter: F (forward),
// B (full backward), I (input gradient) and W (weight gradient).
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
  kBackward,    // A full backward pass: kInputGrad and kWeightGrad at once.
  kInputGrad,   // The half of a backward pass that the previous stage waits for.
  kWeightGrad,  // The half of a backward pass that nothing waits for until the optimizer steps.
};

struct Action {
  bool operator==(const Action&) const = default;

  // Whether the action computes the gradient for the previous stage, as B and I do.
  bool ComputesInputGrad() const { return kind == ActionKind::kBackward || kind == ActionKind::kInputGrad; }
  // Whether the action is the stage's last for its microbatch and so frees the activations, as B and W do.
  bool Releases() const { return kind == ActionKind::kBackward || kind == ActionKind::kWeightGrad; }

  // 'F', 'B', 'I' or 'W'.
  char Letter() const;
  // The stage, letter and microbatch, as in PyTorch's schedule CSV: "2I0".
  std::string Code() const;
  // The action in words, such as "backward of microbatch 5 on stage 2".
  std::string Describe() const;

  ActionKind kind = ActionKind::kForward;
  int stage = 0;
  int microbatch = 0;
};

struct Schedule {
  int ranks() const { return static_cast<int>(actions.size()); }
  int stages() const { return static_cast<int>(stage_ranks.size()); }

  // Source() is the stage whose result `action` consumes, and Destination() is the stage that consumes the result of
  // `action`. Each is nullopt beyond the ends of the pipeline, and for W.
  std::optional<int> Source(const Action& action) const;
  std::optional<int> Destination(const Action& action) const;

  // A dense index for the action, below slots(). B and I of the same stage and microbatch share a slot.
  size_t Slot(const Action& action) const;
  size_t slots() const;
  // The actions that must end before `action` starts. A dependency on an I is also met by the corresponding B.
  std::vector<Action> Dependencies(const Action& action) const;

  int microbatches = 0;
  // The rank that holds each stage.
  std::vector<int> stage_ranks;
  // What each rank does, in order.
  std::vector<std::vector<Action>> actions;
};

// A microbatch is outstanding (in flight) at a stage from its F until its B or W ends. These functions return the peak
// number of outstanding microbatches at each stage, and over all the stages of each rank.
std::vector<int> PeakOutstandingByStage(const Schedule& schedule);
std::vector<int> PeakOutstandingByRank(const Schedule& schedule);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_SCHEDULE_H_
