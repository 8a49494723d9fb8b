#include "sluice/engine/pipeline.h"

#include <map>
#include <utility>

#include "ATen/ops/zeros.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/trace.h"
#include "sluice/comm/collectives.h"
#include "sluice/comm/device.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/transports.h"
#include "sluice/engine/executor.h"
#include "sluice/engine/fetch.h"
#include "sluice/engine/local_model.h"
#include "sluice/optimizer/optimizer.h"
#include "sluice/optimizer/ties.h"

namespace sluice {
namespace {

class RankPipeline final : public Pipeline {
 public:
  RankPipeline(Session& session, const PipelineOptions& options)
      : session_(session),
        options_(options),
        limiter_(options.layout.max_outstanding),
        timer_(options.device),
        feeder_(options.device) {}

  absl::Status Start(const Model& model) {
    return Guarded([&] {
      SLUICE_RETURN_IF_ERROR(options_.optimizer.Check());
      SLUICE_ASSIGN_OR_RETURN(layout_, Layout::Make(model.LayerCosts(), session_.world_size(), options_.layout));
      SLUICE_ASSIGN_OR_RETURN(local_, LocalModel::Build(session_, model, layout_, options_.device));
      SLUICE_ASSIGN_OR_RETURN(communicator_,
                              (options_.transport ? options_.transport : OpenCommunicator)(session_, options_.device));
      session_.Await("its connections");
      SLUICE_RETURN_IF_ERROR(communicator_->Connect(local_->peers));
      const auto index = [](std::string* out, const auto& entry) { absl::StrAppend(out, entry.first); };
      session_.Work(
          absl::StrCat("the allocation of the parameters of stage ", absl::StrJoin(local_->stages, " and ", index)));
      optimizer_ = std::make_unique<Optimizer>(local_->table, options_.device, options_.optimizer);
      loss_ = at::zeros({2}, at::device(options_.device).dtype(at::kDouble));
      SLUICE_RETURN_IF_ERROR(FillParameters());
      // So that no rank starts on a step, or touches its output, while another may yet fail to load.
      return session_.AllGather("").status();
    });
  }

  bool needs_inputs() const override { return local_->stages.contains(0); }
  bool needs_targets() const override { return local_->stages.contains(layout_.stages() - 1); }
  const ParameterTable& parameters() const override { return local_->table; }

  absl::Status ForwardBackward(const Batch& batch) override {
    if (batch.empty()) return BadInput("a batch needs at least one microbatch");
    return Guarded([&] {
      session_.SetStep(optimizer_->steps() + 1);
      session_.Work("the preparation of a batch");
      const int count = static_cast<int>(batch.size());
      if (!schedules_.contains(count)) {
        SLUICE_ASSIGN_OR_RETURN(CompiledSchedule compiled, layout_.Compile(count));
        schedules_.emplace(count, std::move(compiled));
      }
      feeder_.Load(batch, needs_inputs(), needs_targets());
      const absl::Cleanup unload = [&] { feeder_.Clear(); };
      return Execute({session_, *communicator_, local_->stages, limiter_, timer_},
                     {schedules_.at(count), feeder_, HashNumber(options_.seed, optimizer_->steps()),
                      std::exchange(microbatches_in_step_, microbatches_in_step_ + count), options_.recompute, loss_});
    });
  }

  absl::StatusOr<StepResult> Step() override {
    if (microbatches_in_step_ == 0 && session_.status().ok())
      return absl::FailedPreconditionError("Step() needs a ForwardBackward() before it");
    return Guarded([&]() -> absl::StatusOr<StepResult> {
      session_.Await("the gradients of tied weights");
      SLUICE_RETURN_IF_ERROR(SumTiedGradients(*communicator_, local_->table));
      const at::Tensor norms =
          Timed("the gradient norm", [&] { return BlockNorms(local_->table, session_.rank(), options_.device); });
      session_.Await("the other ranks' gradient norms");
      SLUICE_ASSIGN_OR_RETURN(const StepTotals totals, ReduceTotals(*communicator_, local_->table, norms, loss_));
      loss_.zero_();
      microbatches_in_step_ = 0;
      return Timed("the optimizer step", [&] { return optimizer_->Step(totals); });
    });
  }

  absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    return Guarded([&] {
      session_.Await("the parameter " + info->name);
      return FetchValue(*communicator_, *info);
    });
  }

  absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    if (!info->trainable) return at::Tensor();
    return Guarded([&] {
      session_.Await("the gradient of " + info->name);
      return FetchMeanGradient(*communicator_, *info, loss_[1]);
    });
  }

  absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() override {
    return Guarded([&]() -> absl::StatusOr<std::vector<RankStatistics>> {
      session_.Await("the other ranks' statistics");
      SLUICE_RETURN_IF_ERROR(communicator_->Synchronize());
      const std::vector<int64_t> own = {absl::ToInt64Nanoseconds(timer_.Take()), limiter_.TakePeak(),
                                        PeakMemoryBytes(options_.device)};
      SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all, GatherValues(*communicator_, "statistics", own));
      std::vector<RankStatistics> statistics;
      for (const Value& value : all) {
        const std::vector<int64_t> numbers = value.toIntVector();
        statistics.push_back({absl::Nanoseconds(numbers[0]), static_cast<int>(numbers[1]), numbers[2]});
      }
      return statistics;
    });
  }

 private:
  // The frame of every public call: on the rank's device, without autograd, and failing the job if it fails.
  template <typename Body>
  std::invoke_result_t<Body> Guarded(const Body& body) {
    SLUICE_RETURN_IF_ERROR(session_.status());
    auto result = CatchExceptions([&] {
      const c10::DeviceGuard device(options_.device);
      const c10::NoGradGuard no_graph;
      return body();
    });
    if (!result.ok()) return session_.Fail(WithRemedies(StatusOf(result)));
    session_.Idle();
    return result;
  }

  absl::Status WithRemedies(const absl::Status& failure) const {
    if (!absl::IsResourceExhausted(failure)) return failure;
    std::string remedies;
    // Until the first pass, all that is held is the parameters and their state.
    if (!schedules_.empty()) {
      remedies = absl::StrCat("cut the batch into more microbatches, ", options_.recompute ? "" : "turn on recompute, ",
                              "lower max_outstanding, ");
    }
    return absl::ResourceExhaustedError(absl::StrCat(absl::StripSuffix(failure.message(), "."),
                                                     ". To need less memory, ", remedies,
                                                     "give this rank fewer layers in the split, or use more ranks"));
  }

  template <typename Body>
  std::invoke_result_t<Body> Timed(const std::string& what, const Body& body) {
    const TraceRange range(what);
    session_.Work(what);
    timer_.Start();
    auto result = body();
    timer_.Stop();
    return result;
  }

  absl::Status FillParameters() {
    for (const ParameterInfo& info : local_->table.entries()) {
      const Parameter* parameter = info.FirstLocal();
      if (parameter == nullptr) continue;
      session_.Work("the loading of " + info.name);
      if (options_.load) {
        SLUICE_RETURN_IF_ERROR(options_.load(info, parameter->value));
      } else {
        parameter->value.copy_(InitialValue(parameter->spec, options_.seed));
      }
    }
    return absl::OkStatus();
  }

  Session& session_;
  const PipelineOptions options_;
  Layout layout_;
  std::unique_ptr<LocalModel> local_;
  std::unique_ptr<Optimizer> optimizer_;
  // By microbatch count.
  std::map<int, CompiledSchedule> schedules_;
  Limiter limiter_;
  BusyTimer timer_;
  Feeder feeder_;
  // Since the last step: the loss sum and weight, and the number of microbatches.
  at::Tensor loss_;
  int64_t microbatches_in_step_ = 0;
  // Last, so that its transfers end before the memory above is freed.
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(Session& session, const Model& model,
                                                           const PipelineOptions& options) {
  auto pipeline = std::make_unique<RankPipeline>(session, options);
  SLUICE_RETURN_IF_ERROR(pipeline->Start(model));
  return pipeline;
}

}  // namespace sluice
