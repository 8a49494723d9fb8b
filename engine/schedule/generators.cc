#include "sluice/engine/schedule/generators.h"

#include <algorithm>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/schedule/zero_bubble.h"

namespace sluice {
namespace {

// GPipe, 1F1B and interleaved 1F1B have one shape. A rank holds stages rank, rank + ranks, ..., and takes the
// microbatches through them in rounds. After some forwards of warm-up, it alternates one forward with one backward.
struct Shape {
  int ranks;
  int chunks;
  int microbatches;

  // Rounds are as even as possible, the longer ones first. Every round has at least `ranks` microbatches, unless there
  // is only one round. A shorter round would return to a rank that is still warming up.
  int rounds() const { return std::max(1, microbatches / ranks); }
  int RoundLength(int round) const { return microbatches / rounds() + (round < microbatches % rounds() ? 1 : 0); }
};

using WarmUp = int (*)(const Shape& shape, int rank);

int GpipeWarmUp(const Shape& shape, int /*rank*/) { return shape.microbatches; }

int OneFOneBWarmUp(const Shape& shape, int rank) { return shape.ranks - 1 - rank; }

int InterleavedWarmUp(const Shape& shape, int rank) {
  if (shape.chunks == 1) return OneFOneBWarmUp(shape, rank);
  return (shape.chunks - 1) * shape.RoundLength(0) + 2 * (shape.ranks - 1 - rank);
}

std::vector<Action> RankOrder(const Shape& shape, int rank, int warm_up) {
  std::vector<Action> forwards;
  std::vector<Action> backwards;
  for (int round = 0, first = 0; round < shape.rounds(); first += shape.RoundLength(round++)) {
    for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      for (int microbatch = first; microbatch < first + shape.RoundLength(round); ++microbatch) {
        forwards.push_back({ActionKind::kForward, chunk * shape.ranks + rank, microbatch});
        backwards.push_back({ActionKind::kBackward, (shape.chunks - 1 - chunk) * shape.ranks + rank, microbatch});
      }
    }
  }
  std::vector<Action> order;
  size_t next = 0;
  for (size_t i = 0; i < backwards.size(); ++i) {
    while (next < forwards.size() && next <= i + warm_up) order.push_back(forwards[next++]);
    order.push_back(backwards[i]);
  }
  return order;
}

ScheduleFamily Looped(int ranks, int chunks, WarmUp warm_up) {
  ScheduleFamily family{LoopedPlacement(ranks, chunks)};
  family.order = [=](int microbatches) {
    const Shape shape{ranks, chunks, microbatches};
    std::vector<std::vector<Action>> lists(ranks);
    for (int rank = 0; rank < ranks; ++rank) lists[rank] = RankOrder(shape, rank, warm_up(shape, rank));
    return lists;
  };
  return family;
}

struct Generator {
  // The value of schedule.kind.
  const char* name;
  ScheduleFamily (*make)(int ranks, int chunks);
  // As in ScheduleFamily.
  bool holds_all_microbatches = false;
};

// The planner compares the schedules in this order, and of two that are equally good it takes the earlier.
constexpr Generator kGenerators[] = {
    {"1f1b", [](int ranks, int /*chunks*/) { return Looped(ranks, 1, OneFOneBWarmUp); }},
    {"gpipe", [](int ranks, int /*chunks*/) { return Looped(ranks, 1, GpipeWarmUp); }, /*holds_all_microbatches=*/true},
    {"interleaved", [](int ranks, int chunks) { return Looped(ranks, chunks, InterleavedWarmUp); }},
    {"zero_bubble", [](int ranks, int /*chunks*/) { return ZeroBubbleH1(ranks); }},
    {"zbv", [](int ranks, int /*chunks*/) { return ZeroBubbleV(ranks); }},
    {"v_half", [](int ranks, int /*chunks*/) { return VHalf(ranks); }},
    {"dualpipev", [](int ranks, int /*chunks*/) { return DualPipeV(ranks); }},
};

}  // namespace

std::vector<std::string> ScheduleNames() {
  std::vector<std::string> names;
  for (const Generator& generator : kGenerators) names.emplace_back(generator.name);
  return names;
}

absl::StatusOr<ScheduleFamily> NamedSchedule(std::string_view kind, int ranks, int chunks) {
  if (ranks < 1 || chunks < 1) return BadInput("a schedule needs at least one rank and one chunk");
  for (const Generator& generator : kGenerators) {
    if (kind != generator.name) continue;
    ScheduleFamily family = generator.make(ranks, chunks);
    family.holds_all_microbatches = generator.holds_all_microbatches;
    return family;
  }
  return BadInput("the schedule \"", kind, "\" is not available; ", Suggest(kind, ScheduleNames()));
}

bool TakesChunks(std::string_view kind) {
  const absl::StatusOr<ScheduleFamily> one = NamedSchedule(kind, 1, 1);
  return one.ok() && one->stage_ranks != NamedSchedule(kind, 1, 2)->stage_ranks;
}

}  // namespace sluice
