#include "sluice/engine/schedule/validator.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

// How many microbatches a stage has taken through each phase.
struct Progress {
  int forwards = 0;
  int input_grads = 0;
  int weight_grads = 0;
};

absl::Status Advance(const Action& action, int& done) {
  if (action.microbatch < done) return BadInput("repeats work that is already done");
  if (action.microbatch > done) return BadInput("is out of order: microbatch ", done, " must come first");
  ++done;
  return absl::OkStatus();
}

absl::Status CheckAction(const Schedule& schedule, int rank, const Action& action, std::vector<Progress>& stages) {
  if (action.stage < 0 || action.stage >= schedule.stages() || action.microbatch < 0 ||
      action.microbatch >= schedule.microbatches) {
    return BadInput("is outside the ", Count(schedule.stages(), "stage"), " and ",
                    Count(schedule.microbatches, "microbatch"));
  }
  if (schedule.stage_ranks[action.stage] != rank)
    return BadInput("belongs to rank ", schedule.stage_ranks[action.stage]);
  Progress& progress = stages[action.stage];
  if (action.kind == ActionKind::kForward) return Advance(action, progress.forwards);
  if (action.ComputesInputGrad()) SLUICE_RETURN_IF_ERROR(Advance(action, progress.input_grads));
  return action.Releases() ? Advance(action, progress.weight_grads) : absl::OkStatus();
}

bool Matches(const Instruction& mine, int rank, const Instruction& theirs) {
  return theirs.kind != Instruction::Kind::kCompute && theirs.kind != mine.kind && theirs.peer == rank &&
         theirs.action == mine.action;
}

// Lists, in order, what makes a rank of one replica wait for the other replicas.
std::vector<std::string> AllToAllsOf(const std::vector<Action>& actions, const std::set<int>& with_experts,
                                     const ReplicaPass& pass) {
  std::vector<std::string> list;
  for (const Action& action : actions) {
    if (!with_experts.contains(action.stage) || action.microbatch >= pass.microbatches ||
        action.kind == ActionKind::kWeightGrad || (pass.forward_only && action.ComputesInputGrad()))
      continue;
    if (const int64_t layers = pass.recomputed[action.stage]; layers > 0 && action.ComputesInputGrad())
      list.push_back(absl::StrCat("the recomputation of ", Count(layers, "layer"), " for the ", action.Describe()));
    list.push_back("the " + action.Describe());
  }
  list.emplace_back("the end of its pass");
  return list;
}

}  // namespace

absl::Status CheckActions(const Schedule& schedule) {
  if (schedule.microbatches < 1 || schedule.stages() < 1) return BadInput("a schedule needs a stage and a microbatch");
  const std::set<int> holders(schedule.stage_ranks.begin(), schedule.stage_ranks.end());
  if (std::ssize(holders) != schedule.ranks() || *holders.begin() != 0 || *holders.rbegin() != schedule.ranks() - 1) {
    return BadInput("the schedule's stages must cover its ", Count(schedule.ranks(), "rank"), " and no other");
  }
  std::vector<Progress> stages(schedule.stages());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const Action& action : schedule.actions[rank]) {
      if (const absl::Status status = CheckAction(schedule, rank, action, stages); !status.ok()) {
        return BadInput("in the schedule of rank ", rank, ", ", action.Code(), " ", status.message());
      }
    }
  }
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    for (const auto& [kind, done] : {std::pair(ActionKind::kForward, stages[stage].forwards),
                                     std::pair(ActionKind::kBackward, stages[stage].input_grads),
                                     std::pair(ActionKind::kWeightGrad, stages[stage].weight_grads)}) {
      if (done == schedule.microbatches) continue;
      return BadInput("the schedule of rank ", schedule.stage_ranks[stage], " lacks ",
                      Action{kind, stage, done}.Code());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckPrograms(const Schedule& schedule, const std::vector<Program>& programs) {
  // For each rank, the results that it has computed or received.
  std::vector<std::vector<bool>> held(programs.size(), std::vector<bool>(schedule.slots()));
  std::vector<size_t> next(programs.size());
  const auto head = [&](int rank) {
    return next[rank] < programs[rank].size() ? &programs[rank][next[rank]] : nullptr;
  };
  std::vector<int> awake(programs.size());
  std::iota(awake.begin(), awake.end(), 0);
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    const auto holds = [&](const Action& action) -> bool { return held[rank][schedule.Slot(action)]; };
    for (; head(rank) != nullptr; ++next[rank]) {
      const Instruction& mine = *head(rank);
      const size_t slot = schedule.Slot(mine.action);
      if (mine.kind == Instruction::Kind::kCompute) {
        if (!std::ranges::all_of(schedule.Dependencies(mine.action), holds)) break;
      } else {
        const Instruction* theirs = head(mine.peer);
        if (theirs == nullptr || !Matches(mine, rank, *theirs)) break;
        if (!held[mine.kind == Instruction::Kind::kSend ? rank : mine.peer][slot]) break;
        held[mine.peer][slot] = true;
        ++next[mine.peer];
        awake.push_back(mine.peer);
      }
      held[rank][slot] = true;
    }
  }
  std::vector<std::string> blocked;
  for (int rank = 0; rank < std::ssize(programs); ++rank) {
    if (head(rank) != nullptr)
      blocked.push_back(absl::StrCat("rank ", rank, " is blocked at ", head(rank)->Describe()));
  }
  if (blocked.empty()) return absl::OkStatus();
  return BadInput("the schedule deadlocks on its transfers: ", absl::StrJoin(blocked, "; "));
}

absl::Status CheckAllToAlls(const Schedule& schedule, const std::set<int>& with_experts,
                            std::span<const ReplicaPass> replicas) {
  for (size_t replica = 1; replica < replicas.size(); ++replica) {
    for (int rank = 0; rank < schedule.ranks() && replicas[replica] != replicas[0]; ++rank) {
      const std::vector<std::string> first = AllToAllsOf(schedule.actions[rank], with_experts, replicas[0]);
      const std::vector<std::string> other = AllToAllsOf(schedule.actions[rank], with_experts, replicas[replica]);
      if (const auto [ours, theirs] = std::ranges::mismatch(first, other); ours != first.end()) {
        return BadInput("the experts' all-to-alls would deadlock on pipeline rank ", rank, ": replica 0 would be at ",
                        *ours, ", and replica ", replica, " at ", *theirs);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice
