#include "sluice/engine/execution/executor.h"

#include <optional>
#include <string>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/value_codec.h"
#include "sluice/runtime/nvtx_range.h"

namespace sluice {
namespace {

class Executor {
 public:
  Executor(const RankResources& rank, const Pass& pass)
      : rank_(rank), pass_(pass), schedule_(pass.compiled.schedule), finished_(pass.microbatches) {
    if (!pass.forward_only) moves_ = PlanOffload(schedule_, rank.communicator.rank(), pass.savings.offload_activations);
    std::erase_if(moves_, [&](const OffloadMove& move) { return move.microbatch >= pass.microbatches; });
  }

  absl::StatusOr<std::vector<Stage::Result>> Run() {
    for (const Instruction& instruction : pass_.compiled.programs[rank_.communicator.rank()]) {
      SLUICE_RETURN_IF_ERROR(rank_.session.status());
      const Action& action = instruction.action;
      const bool computes = instruction.kind == Instruction::Kind::kCompute;
      if (computes) MoveActivations(next_action_++);
      // Both sides of a transfer skip it, so the remaining transfers keep their global order and cannot deadlock.
      if (pass_.forward_only && action.kind != ActionKind::kForward) continue;
      const bool skipped = action.microbatch >= pass_.microbatches;
      if (!skipped) {
        const NvtxRange range(Describe(instruction));
        SLUICE_RETURN_IF_ERROR(computes ? Compute(action) : Transfer(instruction));
      }
      const bool tells = SendsGradient(action) ? instruction.kind == Instruction::Kind::kSend : skipped && computes;
      if (pass_.listener && tells && IsLast(action) && action.Releases())
        pass_.listener(rank_.stages.at(action.stage).first_layer());
    }
    rank_.session.Await("its last sends");
    SLUICE_RETURN_IF_ERROR(rank_.communicator.Flush());
    return std::move(finished_);
  }

 private:
  // Describes an instruction, naming its peer by global rank.
  std::string Describe(Instruction instruction) const {
    if (instruction.peer >= 0) instruction.peer = rank_.communicator.GlobalRank(instruction.peer);
    return instruction.Describe();
  }

  // Makes the moves that come before the action at `index`.
  void MoveActivations(size_t index) {
    for (; next_move_ < moves_.size() && moves_[next_move_].before == index; ++next_move_)
      rank_.stages.at(moves_[next_move_].stage).Move(moves_[next_move_]);
  }

  absl::Status Transfer(const Instruction& instruction) {
    const Action& action = instruction.action;
    const int peer = rank_.communicator.GlobalRank(instruction.peer);
    const std::string what = absl::StrCat("the ", action.kind == ActionKind::kForward ? "activations" : "gradients",
                                          " of microbatch ", action.microbatch, " from stage ", action.stage);
    rank_.session.Await(instruction.kind == Instruction::Kind::kSend ? absl::StrCat("rank ", peer, " to receive ", what)
                                                                     : absl::StrCat(what, " on rank ", peer));
    const std::string label = absl::StrCat(instruction.action.Code(), " of ", Count(pass_.microbatches, "microbatch"),
                                           pass_.forward_only ? ", forward only" : "");
    if (instruction.kind == Instruction::Kind::kSend) {
      SLUICE_ASSIGN_OR_RETURN(const Value result, TakeResult(instruction.action));
      return SendValue(rank_.communicator, instruction.peer, label, result);
    }
    SLUICE_ASSIGN_OR_RETURN(results_[schedule_.Slot(instruction.action)],
                            PostReceiveValue(rank_.communicator, instruction.peer, label));
    return absl::OkStatus();
  }

  absl::Status Compute(const Action& action) {
    Value operand;
    if (const std::optional<int> source = schedule_.Source(action)) {
      rank_.session.Await(absl::StrCat(action.kind == ActionKind::kForward ? "the activations" : "the gradients",
                                       " for the ", action.Describe()));
      SLUICE_ASSIGN_OR_RETURN(operand, TakeResult({action.kind, *source, action.microbatch}));
    }
    rank_.session.Work(action.Describe());
    if (action.kind == ActionKind::kForward && !pass_.forward_only) {
      SLUICE_RETURN_IF_ERROR(rank_.limiter.Acquire(action.stage));
      rank_.session.SetOutstanding(rank_.limiter.total());
    }
    rank_.timer.Start(action.Code());
    SLUICE_ASSIGN_OR_RETURN(Value result, Perform(action, std::move(operand)));
    if (schedule_.Destination(action))
      results_[schedule_.Slot(action)] = [result = std::move(result)] { return result; };
    rank_.timer.Stop();
    if (action.Releases()) {
      rank_.limiter.Release(action.stage);
      rank_.session.SetOutstanding(rank_.limiter.total());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Value> Perform(const Action& action, Value operand) {
    Stage& stage = rank_.stages.at(action.stage);
    if (action.ComputesInputGrad())
      return stage.Backward(action.microbatch, std::move(operand), /*defer_weights=*/!action.Releases(),
                            ListenerFor(action));
    if (action.kind == ActionKind::kWeightGrad) {
      SLUICE_RETURN_IF_ERROR(stage.WeightGradients(action.microbatch));
      return Value();
    }
    const bool last = action.stage + 1 == schedule_.stages();
    if (action.stage == 0) operand = pass_.prefetcher.Get(action.microbatch).input;
    const Microbatch& on_host = pass_.prefetcher.OnHost(action.microbatch);
    Stage::Work work{std::move(operand),
                     last ? pass_.prefetcher.Get(action.microbatch).target : Value(),
                     pass_.random_key(action.microbatch),
                     pass_.savings.recompute[action.stage],
                     pass_.loss_scale,
                     last ? on_host.target : Value(),
                     on_host.side_inputs.empty() ? SideInputs() : pass_.prefetcher.Get(action.microbatch).side_inputs,
                     on_host.side_inputs,
                     pass_.auxiliary_scales};
    // There is always a next action, since a forward is never last in a rank's list.
    const Action& next = schedule_.actions[rank_.communicator.rank()][next_action_];
    work.backward_is_next = next.stage == action.stage && next.microbatch == action.microbatch;
    work.offload = next_move_ < moves_.size() && moves_[next_move_].before == next_action_ &&
                   moves_[next_move_].kind == OffloadMove::Kind::kStartOffload;
    work.adapters = !pass_.forward_only || pass_.forward_only->adapters;
    if (pass_.forward_only && action.microbatch < std::ssize(pass_.forward_only->sequences))
      work.sequence = pass_.forward_only->sequences[action.microbatch];
    SLUICE_ASSIGN_OR_RETURN(Stage::Result result, pass_.forward_only
                                                      ? stage.Evaluate(std::move(work), pass_.forward_only->loss)
                                                      : stage.Forward(action.microbatch, std::move(work)));
    Stage::Result& finished = finished_[action.microbatch];
    if (result.terms.defined()) finished.AddTerms(result.terms);
    if (!last) return std::move(result.output);
    if (!pass_.forward_only || pass_.forward_only->outputs) finished.output = std::move(result.output);
    return Value();
  }

  bool IsLast(const Action& action) const { return action.microbatch + 1 == schedule_.microbatches; }

  // Whether the action is a whole backward pass (B) whose input gradient goes to another rank. The listener is then
  // called only after that send. NCCL's communicators launch in the host's order, so otherwise the previous stage would
  // wait for the listener's all-reduces.
  bool SendsGradient(const Action& action) const {
    const std::optional<int> stage = schedule_.Destination(action);
    return action.Releases() && stage && schedule_.stage_ranks[*stage] != schedule_.stage_ranks[action.stage];
  }

  Stage::LayerListener ListenerFor(const Action& action) const {
    return IsLast(action) && !SendsGradient(action) ? pass_.listener : nullptr;
  }

  absl::StatusOr<Value> TakeResult(const Action& producer) {
    return results_.extract(schedule_.Slot(producer)).mapped()();
  }

  const RankResources& rank_;
  const Pass& pass_;
  const Schedule& schedule_;
  // The results that this rank has computed or is receiving, by their producer's slot, until they are used or sent.
  std::map<size_t, PendingValue> results_;
  // Each microbatch's loss terms and output so far.
  std::vector<Stage::Result> finished_;
  // The index of the next action in this rank's list in the schedule.
  size_t next_action_ = 0;
  // The moves of activation offload, and the index of the next.
  std::vector<OffloadMove> moves_;
  size_t next_move_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Stage::Result>> Execute(const RankResources& rank, const Pass& pass) {
  return Executor(rank, pass).Run();
}

}  // namespace sluice
