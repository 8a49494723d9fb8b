#include "sluice/engine/generation/ring.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ATen/ops/empty.h"
#include "ATen/ops/tensor.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/value_codec.h"
#include "sluice/engine/generation/draw.h"
#include "sluice/nn/backend/dispatch.h"

namespace sluice {
namespace {

// What a lane carries is a tuple of the plan, the random numbers and the activations; after the last stage, the drawn
// tokens; None while it has no pass; or false once generation has ended.
class Runner {
 public:
  Runner(const GenerationRing& ring, SequenceScheduler& scheduler, const GenerateOptions& options)
      : ring_(ring),
        scheduler_(scheduler),
        options_(options),
        pipeline_(ring.groups.pipeline->communicator()),
        stages_(ring.layout.stages()),
        spacing_(LaneSpacing(ring.layout.family.stage_ranks, pipeline_.size())),
        lanes_(pipeline_.size()) {}

  absl::Status Run() {
    for (; std::ranges::any_of(lanes_, [&](const Lane& lane) { return tick_ <= lane.last_tick; }); ++tick_) {
      for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
        if (const std::optional<int> stage = StageOf(lane); stage && ring_.stages.contains(*stage))
          SLUICE_RETURN_IF_ERROR(Compute(lanes_[lane], *stage));
      }
      SLUICE_RETURN_IF_ERROR(Transfer());
    }
    return absl::OkStatus();
  }

 private:
  struct Lane {
    Value carried;
    // The tick at which the lane's end reaches the last stage, once this rank has seen that end.
    int64_t last_tick = INT64_MAX;
    // On the rank of the first stage: the pass that is under way.
    SequenceScheduler::Pass pass;
  };

  std::optional<int> StageOf(int lane) const {
    const int64_t age = tick_ - int64_t{lane} * spacing_;
    return age < 0 || tick_ > lanes_[lane].last_tick ? std::nullopt : std::optional(static_cast<int>(age % stages_));
  }

  absl::Status Compute(Lane& lane, int stage) {
    SLUICE_RETURN_IF_ERROR(pipeline_.session().status());
    if (stage == 0) SLUICE_RETURN_IF_ERROR(StartPass(lane));
    if (lane.carried.isBool()) lane.last_tick = tick_ + stages_ - 1 - stage;
    if (!lane.carried.isTuple()) return absl::OkStatus();
    pipeline_.session().Work(absl::StrCat("generation in stage ", stage));
    const auto items = std::exchange(lane.carried, {}).toTupleRef().elements().vec();
    const PagePlan plan = PagePlan::Unpack(items[0]);
    const PagedBatch batch(plan, ring_.caches[stage], pipeline_.device());
    batch.cache.Rewind();
    SLUICE_ASSIGN_OR_RETURN(
        const Stage::Result result,
        ring_.stages.at(stage).Evaluate({.input = items[2], .paged = &batch, .adapters = options_.adapters},
                                        /*scored=*/false));
    lane.carried = stage + 1 < stages_ ? Value(c10::ivalue::Tuple::create(items[0], items[1], result.output))
                                       : DrawTokens(result.output.toTensor(),
                                                    Upload(items[1].toTensor(), pipeline_.device()), options_);
    return absl::OkStatus();
  }

  // Hands the scheduler the tokens that the lane has brought back, and gives the lane its next pass.
  absl::Status StartPass(Lane& lane) {
    if (lane.carried.isTensor()) {
      at::Tensor drawn = lane.carried.toTensor();
      if (!drawn.is_cpu()) {
        drawn =
            at::empty(drawn.sizes(), at::dtype(at::kDouble).pinned_memory(true)).copy_(drawn, /*non_blocking=*/true);
        pipeline_.session().Await("the new tokens");
        SLUICE_RETURN_IF_ERROR(pipeline_.Synchronize());
      }
      scheduler_.Finish(lane.pass, drawn);
    }
    lane.pass = scheduler_.Next();
    bool done = scheduler_.done();
    if (ring_.groups.expert != nullptr) {
      // The replicas that share experts run each pass together.
      const std::vector<int64_t> own = {done ? 1 : 0, std::ssize(lane.pass.tokens)};
      SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all,
                              AllGatherValues(ring_.groups.expert->communicator(), "the other replicas' passes", own));
      for (const Value& other : all) {
        done = done && other.toIntVector()[0] == 1;
        if (lane.pass.tokens.empty() && other.toIntVector()[1] > 0) lane.pass = SequenceScheduler::Filler();
      }
    }
    const SequenceScheduler::Pass& pass = lane.pass;
    lane.carried = done ? Value(false) : Value();
    if (pass.tokens.empty()) return absl::OkStatus();
    lane.carried = c10::ivalue::Tuple::create(pass.plan.Pack(), at::tensor(pass.uniforms).view({-1, 2}),
                                              Upload(at::tensor(pass.tokens).unsqueeze(0), pipeline_.device()));
    return absl::OkStatus();
  }

  absl::Status Transfer() {
    pipeline_.session().Await("the other stages' passes of generation");
    std::vector<std::pair<Lane*, PendingValue>> arriving;
    for (int index = 0; index < std::ssize(lanes_); ++index) {
      Lane& lane = lanes_[index];
      const std::optional<int> stage = StageOf(index);
      if (!stage || tick_ == lane.last_tick) continue;
      const int from = ring_.layout.RankOfStage(*stage);
      const int to = ring_.layout.RankOfStage((*stage + 1) % stages_);
      if (from == to) continue;
      const std::string label = absl::StrCat("lane ", index, " of generation from stage ", *stage);
      if (from == pipeline_.rank())
        SLUICE_RETURN_IF_ERROR(SendValue(pipeline_, to, label, std::exchange(lane.carried, {})));
      if (to != pipeline_.rank()) continue;
      SLUICE_ASSIGN_OR_RETURN(PendingValue pending, PostReceiveValue(pipeline_, from, label));
      arriving.emplace_back(&lane, std::move(pending));
    }
    for (const auto& [lane, pending] : arriving) {
      SLUICE_ASSIGN_OR_RETURN(lane->carried, pending());
    }
    return pipeline_.Flush();
  }

  const GenerationRing& ring_;
  SequenceScheduler& scheduler_;
  const GenerateOptions& options_;
  Communicator& pipeline_;
  const int stages_;
  const int spacing_;
  std::vector<Lane> lanes_;
  int64_t tick_ = 0;
};

}  // namespace

absl::Status GenerationRing::Run(SequenceScheduler& scheduler, const GenerateOptions& options) const {
  return Runner(*this, scheduler, options).Run();
}

int LaneSpacing(const std::vector<int>& stage_ranks, int ranks) {
  const auto stages = static_cast<int>(stage_ranks.size());
  // A tick takes as long as its busiest rank.
  const auto round_time = [&](int spacing) {
    int time = 0;
    for (int tick = 0; tick < stages; ++tick) {
      std::vector<int> loads(ranks);
      for (int lane = 0; lane < ranks; ++lane) ++loads[stage_ranks[(tick + lane * spacing) % stages]];
      time += std::ranges::max(loads);
    }
    return time;
  };
  int best = 1;
  for (int spacing = 2; spacing * ranks <= stages; ++spacing)
    best = round_time(spacing) < round_time(best) ? spacing : best;
  return best;
}

}  // namespace sluice
