#include "sluice/engine/executor.h"

#include <optional>
#include <string>
#include <utility>

#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/base/trace.h"
#include "sluice/comm/value_codec.h"

namespace sluice {
namespace {

class Executor {
 public:
  Executor(const RankResources& rank, const Pass& pass) : rank_(rank), pass_(pass), schedule_(pass.compiled.schedule) {}

  absl::Status Run() {
    for (const Instruction& instruction : pass_.compiled.programs[rank_.communicator.rank()]) {
      SLUICE_RETURN_IF_ERROR(rank_.session.status());
      const TraceRange range(Describe(instruction));
      SLUICE_RETURN_IF_ERROR(instruction.kind == Instruction::Kind::kCompute ? Compute(instruction.action)
                                                                             : Transfer(instruction));
    }
    rank_.session.Await("its last sends");
    return rank_.communicator.Flush();
  }

 private:
  // With the peer's global rank.
  std::string Describe(Instruction instruction) const {
    if (instruction.peer >= 0) instruction.peer = rank_.communicator.GlobalRank(instruction.peer);
    return instruction.Describe();
  }

  absl::Status Transfer(const Instruction& instruction) {
    rank_.session.Await("the " + Describe(instruction));
    const std::string label =
        absl::StrCat(instruction.action.Code(), " of ", Count(schedule_.microbatches, "microbatch"));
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
      rank_.session.Await("the input to the " + action.Describe());
      SLUICE_ASSIGN_OR_RETURN(operand, TakeResult({action.kind, *source, action.microbatch}));
    }
    rank_.session.Work(action.Describe());
    if (action.kind == ActionKind::kForward) SLUICE_RETURN_IF_ERROR(rank_.limiter.Acquire(action.stage));
    rank_.timer.Start(action.Code());
    SLUICE_ASSIGN_OR_RETURN(Value result, Perform(action, std::move(operand)));
    if (schedule_.Destination(action)) {
      results_[schedule_.Slot(action)] = [result = std::move(result)] { return result; };
    } else if (action.kind == ActionKind::kForward) {
      pass_.loss.add_(result.toTensor());
    }
    rank_.timer.Stop();
    if (action.Releases()) rank_.limiter.Release(action.stage);
    ++computed_;
    return absl::OkStatus();
  }

  absl::StatusOr<Value> Perform(const Action& action, Value operand) {
    Stage& stage = rank_.stages.at(action.stage);
    if (action.ComputesInputGrad()) {
      return stage.Backward(action.microbatch, operand, /*defer_weights=*/!action.Releases(),
                            action.microbatch + 1 == schedule_.microbatches ? pass_.listener : nullptr);
    }
    if (action.kind == ActionKind::kWeightGrad) {
      stage.WeightGradients(action.microbatch);
      return Value();
    }
    if (action.stage == 0) operand = pass_.feeder.Get(action.microbatch).input;
    const Value target = action.stage + 1 == schedule_.stages() ? pass_.feeder.Get(action.microbatch).target : Value();
    // Dropping activations saves nothing if the very next action needs them. A forward is never last in its list.
    const Action& next = schedule_.actions[rank_.communicator.rank()][computed_ + 1];
    const bool needed_next = next.stage == action.stage && next.microbatch == action.microbatch;
    return stage.Forward(action.microbatch, {std::move(operand), target,
                                             HashNumber(pass_.random_key, pass_.first_position + action.microbatch),
                                             pass_.recompute[action.stage] && !needed_next});
  }

  absl::StatusOr<Value> TakeResult(const Action& producer) {
    return results_.extract(schedule_.Slot(producer)).mapped()();
  }

  const RankResources& rank_;
  const Pass& pass_;
  const Schedule& schedule_;
  // The results that this rank has computed or is receiving, by their producer's slot, until they are used or sent.
  std::map<size_t, PendingValue> results_;
  size_t computed_ = 0;
};

}  // namespace

absl::Status Execute(const RankResources& rank, const Pass& pass) { return Executor(rank, pass).Run(); }

}  // namespace sluice
