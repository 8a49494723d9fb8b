#include "sluice/engine/pipeline.h"

#include <map>
#include <utility>

#include "ATen/ops/empty.h"
#include "ATen/ops/zeros.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/trace.h"
#include "sluice/comm/device.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/value_collectives.h"
#include "sluice/engine/executor.h"
#include "sluice/engine/fetch.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/schedule/planner.h"
#include "sluice/engine/trace.h"
#include "sluice/optimizer/optimizer.h"
#include "sluice/optimizer/replicas.h"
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
      SLUICE_RETURN_IF_ERROR(CheckAgreement());
      SLUICE_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Make(session_.world_size(), options_.data, options_.tensor));
      SLUICE_RETURN_IF_ERROR(CheckModel(model));
      SLUICE_RETURN_IF_ERROR(CheckLayoutOptions(options_.layout, static_cast<int>(model.layers.size()),
                                                mesh.size(Axis::kPipeline), options_.microbatches));
      session_.Await("its connections");
      SLUICE_ASSIGN_OR_RETURN(groups_, MeshGroups::Open(session_, mesh, options_.device, options_.communication));
      SLUICE_ASSIGN_OR_RETURN(plan_, ChoosePlan(model));
      SLUICE_ASSIGN_OR_RETURN(local_, LocalModel::Build(groups_, model, layout_));
      session_.Await("its connections");
      SLUICE_RETURN_IF_ERROR(groups_.pipeline->communicator().Connect(local_->peers));
      const auto index = [](std::string* out, const auto& entry) { absl::StrAppend(out, entry.first); };
      session_.Work(
          absl::StrCat("the allocation of the parameters of stage ", absl::StrJoin(local_->stages, " and ", index)));
      const BucketOptions bucketing{layout_.LayerStages(), groups_.data->rank(), groups_.data->size(),
                                    options_.optimizer.shard, options_.bucket_bytes};
      buckets_ = AllocateParameters(local_->table, options_.device, bucketing);
      replicas_ = std::make_unique<Replicas>(*groups_.data, buckets_, bucketing);
      optimizer_ = std::make_unique<Optimizer>(buckets_, options_.optimizer);
      loss_ = at::zeros({2}, at::device(options_.device).dtype(at::kDouble));
      SLUICE_RETURN_IF_ERROR(FillParameters());
      // So that no rank starts on a step, or touches its output, while another may yet fail to load.
      return session_.AllGather("").status();
    });
  }

  bool needs_inputs() const override { return local_->stages.contains(0); }
  bool needs_targets() const override { return local_->stages.contains(layout_.stages() - 1); }
  const ParameterTable& parameters() const override { return local_->table; }

  const Plan& plan() const override { return plan_; }
  const MeshGroups& groups() const override { return groups_; }

  absl::Status ForwardBackward(const Batch& batch, bool more_before_step) override {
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
      SLUICE_RETURN_IF_ERROR(replicas_->Reopen());
      Pass pass{schedules_.at(count),
                feeder_,
                HashNumber(options_.seed, optimizer_->steps()),
                microbatches_in_step_ + int64_t{groups_.data->rank()} * count,
                layout_.recompute,
                loss_};
      if (!more_before_step && options_.data > 1)
        pass.listener = [this](int layer) { ThrowIfError(replicas_->StartFrom(layer)); };
      microbatches_in_step_ += int64_t{options_.data} * count;
      return Execute({session_, groups_.pipeline->communicator(), local_->stages, limiter_, timer_}, pass);
    });
  }

  absl::StatusOr<StepResult> Step() override {
    if (microbatches_in_step_ == 0 && session_.status().ok())
      return absl::FailedPreconditionError("Step() needs a ForwardBackward() before it");
    return Guarded([&]() -> absl::StatusOr<StepResult> {
      session_.Await("the other replicas' gradients");
      SLUICE_RETURN_IF_ERROR(replicas_->FinishSums());
      session_.Await("the gradients of tied weights");
      SLUICE_RETURN_IF_ERROR(SumTiedGradients(groups_.pipeline->communicator(), local_->table, buckets_));
      const at::Tensor norms = Timed("the gradient norm", [&] { return BlockNorms(buckets_, groups_); });
      session_.Await("the other ranks' gradient norms");
      SLUICE_ASSIGN_OR_RETURN(const StepTotals totals, ReduceTotals(groups_, norms, loss_));
      loss_.zero_();
      microbatches_in_step_ = 0;
      const StepResult result = Timed("the optimizer step", [&] { return optimizer_->Step(totals); });
      session_.Await("the other replicas' parameters");
      SLUICE_RETURN_IF_ERROR(replicas_->EndStep());
      return result;
    });
  }

  absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    return Guarded([&] {
      session_.Await("the parameter " + info->name);
      return FetchValue(groups_, *info);
    });
  }

  absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    if (!info->trainable) return at::Tensor();
    return Guarded([&]() -> absl::StatusOr<at::Tensor> {
      session_.Await("the gradient of " + info->name);
      SLUICE_RETURN_IF_ERROR(replicas_->FinishWholeSums());
      return FetchMeanGradient(groups_, *info, loss_[1]);
    });
  }

  absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() override {
    return Guarded([&]() -> absl::StatusOr<std::vector<RankStatistics>> {
      session_.Await("the other ranks' statistics");
      Communicator& world = groups_.world->communicator();
      SLUICE_RETURN_IF_ERROR(world.Synchronize());
      const std::vector<int64_t> own = {absl::ToInt64Nanoseconds(timer_.Take()), limiter_.TakePeak(),
                                        PeakMemoryBytes(options_.device)};
      SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all, GatherValues(world, "statistics", own));
      std::vector<RankStatistics> statistics;
      for (const Value& value : all) {
        const std::vector<int64_t> numbers = value.toIntVector();
        statistics.push_back({absl::Nanoseconds(numbers[0]), static_cast<int>(numbers[1]), numbers[2]});
      }
      return statistics;
    });
  }

  absl::Status BeginTrace() override {
    return Guarded([&] {
      session_.Await("its device");
      SLUICE_RETURN_IF_ERROR(groups_.world->communicator().Synchronize());
      timer_.BeginLog();
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::string> EndTrace() override {
    return Guarded([&]() -> absl::StatusOr<std::string> {
      session_.Await("the other ranks' traces");
      SLUICE_RETURN_IF_ERROR(groups_.world->communicator().Synchronize());
      return MergeTraces(groups_.world->communicator(), timer_.EndLog());
    });
  }

 private:
  absl::StatusOr<Plan> ChoosePlan(const Model& model) {
    const LayoutOptions& layout = options_.layout;
    if (layout.memory_limit && !options_.sample) return BadInput("a memory limit needs a sample microbatch");
    ModelProfile profile = EstimateLayers(model);
    if (options_.sample && WantsTimings(layout, groups_.pipeline->size())) {
      SLUICE_ASSIGN_OR_RETURN(profile,
                              MeasureLayers(groups_, model, *options_.sample, options_.optimizer, options_.data));
    }
    session_.Work("the planning");
    SLUICE_ASSIGN_OR_RETURN(std::vector<Plan> plans,
                            MakePlans(profile, groups_.pipeline->size(), options_.microbatches, layout));
    return std::move(plans[0]);
  }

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
      remedies =
          absl::StrCat("cut the batch into more microbatches, ",
                       options_.layout.recompute == true ? "" : "turn on recompute, ", "lower max_outstanding, ");
    }
    return absl::ResourceExhaustedError(
        absl::StrCat(absl::StripSuffix(failure.message(), "."), ". To need less memory, ", remedies,
                     "set memory_limit for the planner, give this rank fewer layers in the split, or use more ranks"));
  }

  template <typename Body>
  std::invoke_result_t<Body> Timed(const std::string& what, const Body& body) {
    const TraceRange range(what);
    session_.Work(what);
    timer_.Start(what);
    auto result = body();
    timer_.Stop();
    return result;
  }

  // On what decides which messages are sent.
  absl::Status CheckAgreement() {
    const std::string own = absl::StrCat(
        "data ", options_.data, ", tensor ", options_.tensor, ", buckets of ", options_.bucket_bytes,
        " bytes, a plan for ", options_.microbatches, " microbatches", options_.sample ? " and a sample" : "",
        options_.optimizer.shard ? ", shard" : "", options_.communication.deterministic ? ", deterministic" : "",
        options_.communication.check ? ", check" : "");
    SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session_.AllGather(own));
    for (size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank] != all[0]) return BadInput("rank ", rank, " has ", all[rank], ", but rank 0 has ", all[0]);
    }
    return absl::OkStatus();
  }

  absl::Status FillParameters() {
    for (const ParameterInfo& info : local_->table.entries()) {
      const Parameter* parameter = info.FirstLocal();
      if (parameter == nullptr) continue;
      session_.Work("the loading of " + info.name);
      at::Tensor whole = parameter->value;
      if (!options_.load) {
        whole = InitialValue(parameter->spec, options_.seed);
      } else {
        if (info.local_shape != info.shape) whole = at::empty(info.shape, info.dtype);
        SLUICE_RETURN_IF_ERROR(options_.load(info, whole));
      }
      if (info.partition) whole = info.partition->PartOf(whole, groups_.tensor->rank(), groups_.tensor->size());
      if (whole.const_data_ptr() != parameter->value.const_data_ptr()) parameter->value.copy_(whole);
    }
    return absl::OkStatus();
  }

  Session& session_;
  const PipelineOptions options_;
  Plan plan_;
  const Layout& layout_ = plan_.layout;
  std::unique_ptr<LocalModel> local_;
  std::vector<Bucket> buckets_;
  std::unique_ptr<Replicas> replicas_;
  std::unique_ptr<Optimizer> optimizer_;
  // By microbatch count.
  std::map<int, CompiledSchedule> schedules_;
  Limiter limiter_;
  BusyTimer timer_;
  Feeder feeder_;
  // Since the last step: the loss sum and weight, and the number of microbatches on all replicas.
  at::Tensor loss_;
  int64_t microbatches_in_step_ = 0;
  // Last, so that their transfers end before the memory above is freed.
  MeshGroups groups_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(Session& session, const Model& model,
                                                           const PipelineOptions& options) {
  auto pipeline = std::make_unique<RankPipeline>(session, options);
  SLUICE_RETURN_IF_ERROR(pipeline->Start(model));
  return pipeline;
}

}  // namespace sluice
