#include "sluice/engine/schedule/transfers.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "absl/strings/str_cat.h"

namespace sluice {

std::string Instruction::Describe() const {
  if (kind == Kind::kCompute) return action.Code();
  return kind == Kind::kSend ? absl::StrCat("send of ", action.Code(), " to rank ", peer)
                             : absl::StrCat("receive of ", action.Code(), " from rank ", peer);
}

std::vector<Program> OrderTransfers(const Schedule& schedule, const Timeline& timeline) {
  std::vector<Timeline::Entry> by_end = timeline.entries;
  std::ranges::stable_sort(by_end, {}, &Timeline::Entry::end);

  // Each transfer's position in the global order, indexed by its producer's slot; -1 for a result that is not sent.
  std::vector<int> place(schedule.slots(), -1);
  std::vector<std::deque<Instruction>> unposted(schedule.ranks());
  int transfers = 0;
  for (const Timeline::Entry& entry : by_end) {
    const std::optional<int> stage = schedule.Destination(entry.action);
    if (!stage || schedule.stage_ranks[*stage] == entry.rank) continue;
    const int receiver = schedule.stage_ranks[*stage];
    place[schedule.Slot(entry.action)] = transfers++;
    unposted[entry.rank].push_back({Instruction::Kind::kSend, entry.action, receiver});
    unposted[receiver].push_back({Instruction::Kind::kReceive, entry.action, entry.rank});
  }

  std::vector<Program> programs(schedule.ranks());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    std::deque<Instruction>& queue = unposted[rank];
    const auto post_through = [&](const Action& producer) {
      while (!queue.empty() && place[schedule.Slot(queue.front().action)] <= place[schedule.Slot(producer)]) {
        programs[rank].push_back(queue.front());
        queue.pop_front();
      }
    };
    for (const Action& action : schedule.actions[rank]) {
      if (const std::optional<int> source = schedule.Source(action))
        post_through({action.kind, *source, action.microbatch});
      programs[rank].push_back({Instruction::Kind::kCompute, action});
      post_through(action);
    }
  }
  return programs;
}

}  // namespace sluice
