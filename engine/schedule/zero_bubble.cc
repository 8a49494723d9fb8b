#include "sluice/engine/schedule/zero_bubble.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <deque>
#include <map>

namespace sluice {
namespace {

using enum ActionKind;

// Builds one rank's list of actions. Each call appends the next microbatch of its kind on the rank's first (chunk 0) or
// second (chunk 1) stage. Actions beyond the microbatch count are dropped, which leaves a valid schedule, so a pattern
// may assume that there are enough microbatches.
class ListWriter {
 public:
  ListWriter(int ranks, int rank, int microbatches)
      : stages_{rank, 2 * ranks - 1 - rank}, microbatches_(microbatches) {}

  void F(int chunk) { Add({kForward, stages_[chunk], forwards_[chunk]++}); }
  void B(int chunk) { Add({kBackward, stages_[chunk], backwards_[chunk]++}); }
  void I(int chunk) {
    owed_.push_back({kWeightGrad, stages_[chunk], backwards_[chunk]});
    Add({kInputGrad, stages_[chunk], backwards_[chunk]++});
  }
  // Appends the oldest pending weight gradient of `chunk`, or of either stage if no chunk is given.
  void W(std::optional<int> chunk = std::nullopt) {
    const auto oldest = chunk ? std::ranges::find(owed_, stages_[*chunk], &Action::stage) : owed_.begin();
    Add(*oldest);
    owed_.erase(oldest);
  }
  void IW(int chunk) {
    I(chunk);
    W(chunk);
  }

  std::vector<Action> Finish() {
    while (!owed_.empty()) W();
    return std::move(list_);
  }

 private:
  void Add(const Action& action) {
    if (action.microbatch < microbatches_) list_.push_back(action);
  }

  const std::array<int, 2> stages_;
  const int microbatches_;
  std::array<int, 2> forwards_ = {};
  std::array<int, 2> backwards_ = {};
  std::deque<Action> owed_;
  std::vector<Action> list_;
};

using Pattern = void (*)(ListWriter& list, int ranks, int rank, int microbatches);

ScheduleFamily Family(int ranks, int chunks, Pattern pattern) {
  return {ZigzagPlacement(ranks, chunks), [=](int microbatches) {
            std::vector<std::vector<Action>> lists(ranks);
            for (int rank = 0; rank < ranks; ++rank) {
              ListWriter list(ranks, rank, microbatches);
              pattern(list, ranks, rank, microbatches);
              lists[rank] = list.Finish();
            }
            return lists;
          }};
}

void H1Pattern(ListWriter& list, int ranks, int rank, int microbatches) {
  for (int i = 0; i < ranks - 1 - rank; ++i) list.F(0);
  for (int i = 0; i < microbatches; ++i) {
    list.F(0);
    list.I(0);
    if (i >= rank) list.W();
  }
}

void VPattern(ListWriter& list, int ranks, int rank, int microbatches) {
  const int below = ranks - rank;
  const int count = std::max(microbatches, 2 * ranks - 1);
  for (int i = 0; i < 2 * below - 1; ++i) list.F(0);
  for (int i = 0; i < rank; ++i) {
    list.F(1);
    list.F(0);
  }
  for (int i = 0; i < count - rank; ++i) {
    if (i >= below) {
      list.F(0);
      list.IW(0);
    }
    list.F(1);
    list.IW(1);
  }
  for (int i = 0; i < rank; ++i) {
    list.I(0);
    list.I(1);
  }
  for (int i = 0; i < below; ++i) list.IW(0);
}

void DualPattern(ListWriter& list, int ranks, int rank, int microbatches) {
  const int below = ranks - 1 - rank;
  const int count = std::max(microbatches, 2 * ranks);
  for (int i = 0; i < 2 * below; ++i) list.F(0);
  for (int i = 0; i < 2 * (rank + 1); ++i) list.F(i % 2);
  for (int i = 0; i < below; ++i) {
    list.IW(1);
    list.F(1);
  }
  for (int i = 0; i < count - ranks; ++i) {
    list.F(0);
    list.B(1);
    list.F(1);
    list.B(0);
  }
  // The second half of the remaining pairs leave their weight gradients for the end.
  for (int i = 0; i < 2 * (rank + 1); ++i) i > rank ? list.I(1 - i % 2) : list.B(1 - i % 2);
  for (int i = 0; i < below; ++i) {
    list.W();
    list.I(0);
  }
}

// V-Half's start times for one microbatch's two F and two I on a rank, in units of one action. Both passes go down the
// V with gaps of 2 between ranks, and back up with gaps of 1. `turns` are the pauses at the three changes of direction.
std::array<int, 4> HalfTimes(int ranks, int rank, const std::array<int, 3>& turns) {
  const int top = 3 * (ranks - 1) + turns[0] + turns[1];
  return {2 * rank, 3 * (ranks - 1) - rank + turns[0], top + 2 * rank, top + 3 * (ranks - 1) - rank + turns[2]};
}

constexpr int kPeriod = 6;

std::bitset<kPeriod> SlotsOf(const std::array<int, 4>& times) {
  std::bitset<kPeriod> taken;
  for (const int time : times) taken.set(time % kPeriod);
  return taken;
}

// Returns the shortest `turns` for HalfTimes() with which microbatches that start kPeriod apart never need a rank at
// the same time. Ranks that are kPeriod apart have the same collisions, so only the first kPeriod ranks are checked.
std::array<int, 3> HalfTurns(int ranks) {
  for (int total = 3;; ++total) {
    for (int first = 1; first < total; ++first) {
      for (int second = 1; first + second < total; ++second) {
        const std::array turns = {first, second, total - first - second};
        bool clear = true;
        for (int rank = 0; rank < std::min(ranks, kPeriod); ++rank)
          clear = clear && SlotsOf(HalfTimes(ranks, rank, turns)).count() == 4;
        if (clear) return turns;
      }
    }
  }
}

void HalfPattern(ListWriter& list, int ranks, int rank, int microbatches) {
  const std::array<int, 4> times = HalfTimes(ranks, rank, HalfTurns(ranks));
  std::bitset<kPeriod> taken = SlotsOf(times);
  std::vector<int> block(times.begin(), times.end());
  for (int time : {times[2], times[3]}) {
    while (taken[time % kPeriod]) ++time;
    taken.set(time % kPeriod);
    block.push_back(time);
  }
  std::map<int, int> by_time;
  for (int i = 0; i < microbatches; ++i) {
    for (int part = 0; part < kPeriod; ++part) by_time[i * kPeriod + block[part]] = part;
  }
  for (const auto& [time, part] : by_time) part < 2 ? list.F(part) : part < 4 ? list.I(3 - part) : list.W(5 - part);
}

}  // namespace

ScheduleFamily ZeroBubbleH1(int ranks) { return Family(ranks, 1, H1Pattern); }
ScheduleFamily ZeroBubbleV(int ranks) { return Family(ranks, 2, VPattern); }
ScheduleFamily VHalf(int ranks) { return Family(ranks, 2, HalfPattern); }
ScheduleFamily DualPipeV(int ranks) { return Family(ranks, 2, DualPattern); }

}  // namespace sluice
