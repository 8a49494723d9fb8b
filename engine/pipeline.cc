#include "sluice/engine/pipeline.h"

#include <cmath>
#include <utility>

#include "ATen/ops/empty.h"
#include "ATen/ops/tensor.h"
#include "ATen/ops/zeros.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/engine/admission.h"
#include "sluice/engine/execution/executor.h"
#include "sluice/engine/execution/side_inputs.h"
#include "sluice/engine/fetch.h"
#include "sluice/engine/generation/generator.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/saver.h"
#include "sluice/engine/start_up.h"
#include "sluice/engine/state.h"
#include "sluice/engine/trace.h"
#include "sluice/engine/verify/kernel_check.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/random.h"
#include "sluice/optimizer/data_parallel.h"
#include "sluice/optimizer/optimizer.h"
#include "sluice/optimizer/step_totals.h"
#include "sluice/optimizer/tied_weights.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/nvtx_range.h"

namespace sluice {
namespace {

class RankPipeline final : public Pipeline {
 public:
  RankPipeline(Session& session, const Model& model, const PipelineOptions& options)
      : session_(session),
        options_(options),
        losses_(model),
        optional_adapters_(model.optional_adapters),
        side_inputs_{model.side_inputs, model.side_inputs_from_target},
        limiter_(options.layout.max_outstanding),
        timer_(options.device),
        prefetcher_(options.device) {}

  absl::Status Start(const Model& model) {
    return Guarded([&] {
      SLUICE_ASSIGN_OR_RETURN(const Mesh mesh, CheckPipelineOptions(session_, model, options_));
      SLUICE_ASSIGN_OR_RETURN(ranks_on_host_, RanksOnHost(session_));
      if (options_.precision == at::kHalf) loss_scale_.emplace();
      session_.Await("its connections");
      SLUICE_ASSIGN_OR_RETURN(groups_, MeshGroups::Open(session_, mesh, options_.device, options_.communication));
      SLUICE_RETURN_IF_ERROR(CheckKernelsAtStartUp(session_, options_.device, options_.precision));
      SLUICE_ASSIGN_OR_RETURN(plan_, ChoosePlan(groups_, model, options_));
      SLUICE_ASSIGN_OR_RETURN(local_, LocalModel::Build(groups_, model, layout_, options_.seed, precision()));
      admission_ = std::make_unique<Admission>(groups_, layout_, model, local_->table);
      SLUICE_RETURN_IF_ERROR(CheckGroups(options_.optimizer, local_->table));
      session_.Await("its connections");
      SLUICE_RETURN_IF_ERROR(groups_.pipeline->communicator().Connect(local_->peers));
      const auto index = [](std::string* out, const auto& entry) { absl::StrAppend(out, entry.first); };
      session_.Work(
          absl::StrCat("the allocation of the parameters of stage ", absl::StrJoin(local_->stages, " and ", index)));
      bucketing_ = {layout_.LayerStages(),
                    groups_.data->rank(),
                    groups_.data->size(),
                    options_.optimizer.shard && !options_.optimizer.external,
                    options_.bucket_bytes,
                    options_.precision,
                    /*fp32_weights=*/static_cast<bool>(options_.optimizer.torch),
                    layout_.savings.offload_optimizer[groups_.pipeline->rank()],
                    options_.expert};
      buckets_ = AllocateParameters(local_->table, options_.device, bucketing_);
      replicas_ = std::make_unique<DataParallelReducer>(groups_, buckets_, bucketing_);
      reducer_ = std::make_unique<StepReducer>(groups_, buckets_);
      terms_ = at::zeros({losses_.size()}, at::device(options_.device).dtype(at::kDouble));
      SLUICE_RETURN_IF_ERROR(local_->Fill(groups_, options_.seed, options_.load));
      StartOptimizer(options_.optimizer);
      if (model.generation) generator_.emplace(groups_, plan_, *local_, *model.generation, ranks_on_host_);
      // A barrier, so that no rank starts on a step, or touches its output, while another may yet fail to load.
      return session_.AllGather("").status();
    });
  }

  bool needs_inputs() const override { return local_->stages.contains(0); }
  bool needs_targets() const override { return local_->stages.contains(layout_.stages() - 1); }
  const ParameterTable& parameters() const override { return local_->table; }

  const PipelineOptions& options() const override { return options_; }
  const OptimizerOptions& optimizer() const override { return optimizer_->options(); }
  std::vector<std::string> metric_names() const override { return losses_.names(); }
  const Plan& plan() const override { return plan_; }
  const MeshGroups& groups() const override { return groups_; }

  int64_t steps() const override { return steps_; }

  absl::Status ForwardBackward(const Batch& batch, const BackwardOptions& options) override {
    if (microbatches_in_step_ > 0 && options.reduction != reduction_)
      return BadInput("the calls of one step must all average the loss, or all sum it");
    const bool weighs_first = losses_.has_own_weights() && options.reduction == LossReduction::kMean;
    if (weighs_first && microbatches_in_step_ > 0)
      return BadInput("an auxiliary loss with its own weight needs the step's whole batch in one ForwardBackward()");
    SLUICE_ASSIGN_OR_RETURN(const AdmittedBatch share, Admit(batch, /*forward_only=*/false));
    return Guarded([&]() -> absl::Status {
      if (weighs_first) {
        SLUICE_ASSIGN_OR_RETURN(known_weights_,
                                SumOverJob(groups_, "the weights of the losses",
                                           losses_.KnownWeights(batch, needs_inputs(), needs_targets())));
      }
      SLUICE_RETURN_IF_ERROR(replicas_->ResumeAccumulation());
      AttachGradients(buckets_);
      Pass pass = MakePass(share, options_.seed, microbatches_in_step_);
      if (!options.more_before_step && options_.data > 1)
        pass.listener = [this](int layer) { ThrowIfError(replicas_->StartFrom(layer)); };
      pass.loss_scale = LossFactor();
      pass.auxiliary_scales = losses_.GradientScales(known_weights_, options.reduction);
      microbatches_in_step_ += share.total;
      reduction_ = options.reduction;
      SLUICE_ASSIGN_OR_RETURN(results_, Run(batch, share, pass));
      for (const Stage::Result& result : results_) {
        if (result.terms.defined()) terms_.add_(result.terms);
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Evaluation> Forward(const Batch& batch, const ForwardOptions& options) override {
    SLUICE_RETURN_IF_ERROR(CheckAdapters(options.adapters));
    SLUICE_ASSIGN_OR_RETURN(const AdmittedBatch share, Admit(batch, /*forward_only=*/true));
    return Guarded([&]() -> absl::StatusOr<Evaluation> {
      Pass pass = MakePass(share, HashText(options_.seed, "forward only"), 0);
      pass.forward_only = options;
      if (!options.sequences.empty() && options.sequences.size() != batch.size())
        return BadInput("ForwardOptions::sequences needs one id for each microbatch");
      SLUICE_ASSIGN_OR_RETURN(const std::vector<Stage::Result> results, Run(batch, share, pass));
      session_.Await("the results of a forward pass");
      Evaluation evaluation;
      if (options.loss) {
        SLUICE_ASSIGN_OR_RETURN(evaluation.losses, FetchScores(groups_, results, losses_));
      }
      if (options.outputs) {
        SLUICE_ASSIGN_OR_RETURN(evaluation.outputs,
                                FetchOutputs(groups_, std::span(results).first(needs_targets() ? results.size() : 0)));
      }
      return evaluation;
    });
  }

  absl::StatusOr<std::vector<Completion>> Generate(std::span<const Prompt> prompts,
                                                   const GenerateOptions& options) override {
    if (!generator_) return BadInput("this model cannot generate, since its layers keep no key-value cache");
    SLUICE_RETURN_IF_ERROR(CheckAdapters(options.adapters));
    SLUICE_ASSIGN_OR_RETURN(auto outcome, Guarded([&] { return generator_->Run(prompts, options); }));
    return outcome;
  }

  void EndSequence(int64_t sequence) override {
    for (auto& [index, stage] : local_->stages) stage.EndSequence(sequence);
  }

  absl::StatusOr<StepResult> Step() override {
    if (microbatches_in_step_ == 0 && session_.status().ok())
      return absl::FailedPreconditionError("Step() needs a ForwardBackward() before it");
    return Guarded([&]() -> absl::StatusOr<StepResult> {
      session_.Await("the other replicas' gradients");
      SLUICE_RETURN_IF_ERROR(replicas_->FinishGradSync());
      session_.Await("the gradients of tied weights");
      SLUICE_RETURN_IF_ERROR(SumTiedGradients(groups_.pipeline->communicator(), local_->table, buckets_));
      const at::Tensor squares = Timed("the gradient norm", [&] { return reducer_->OwnSquares(); });
      session_.Await("the other ranks' gradient norms");
      const bool mean = reduction_ == LossReduction::kMean;
      SLUICE_ASSIGN_OR_RETURN(const StepTotals on_device,
                              reducer_->Reduce(squares, terms_, {mean, LossFactor(), optimizer().clip_norm}));
      terms_.zero_();
      microbatches_in_step_ = 0;
      SLUICE_ASSIGN_OR_RETURN(const auto updated, Update(on_device));
      const auto& [totals, lr] = updated;
      const at::Tensor terms = totals.terms();
      const Scores scores = losses_.ScoresOf({terms.const_data_ptr<double>(), static_cast<size_t>(terms.numel())});
      if (mean && losses_.has_own_weights() &&
          std::abs(known_weights_[1] - scores.loss.weight) > 1e-4 * known_weights_[1])
        return BadInput("Model::loss_weight gave ", known_weights_[1], " for this step, but the loss gave ",
                        scores.loss.weight);
      StepResult result{.step = ++steps_,
                        .loss = losses_.TotalLoss(scores, reduction_),
                        .grad_norm = totals.grad_norm().item<double>(),
                        .lr = lr,
                        .skipped = std::isnan(totals.divisor().item<double>()),
                        .loss_scale = LossFactor()};
      for (const auto& [name, metric] : scores.metrics) result.metrics[name] = metric.mean();
      optimizer_->CountStep(result.skipped);
      if (loss_scale_) loss_scale_->Update(std::isfinite(totals.squared_norm().item<double>()));
      return result;
    });
  }

  absl::Status ZeroGradients() override {
    return Guarded([&] {
      session_.Await("the other replicas' gradients");
      SLUICE_RETURN_IF_ERROR(replicas_->ResumeAccumulation());
      for (const Bucket& bucket : buckets_) bucket.gradients.zero_();
      terms_.zero_();
      microbatches_in_step_ = 0;
      return absl::OkStatus();
    });
  }

  absl::Status SetOptimizer(const OptimizerOptions& options) override {
    SLUICE_RETURN_IF_ERROR(options.Check());
    SLUICE_RETURN_IF_ERROR(CheckGroups(options, local_->table));
    if (options.external && options_.expert > 1) return BadInput("expert parallelism cannot use an external optimizer");
    if (options.shard != options_.optimizer.shard)
      return BadInput("optimizer.shard cannot change after Pipeline::Create()");
    for (const ParameterInfo& info : local_->table.entries()) {
      if (options.torch && HasRemainder(info))
        return BadInput(info.name,
                        " is stored in bf16, so a torch::optim optimizer must be given when the pipeline is made");
    }
    return Guarded([&] {
      StartOptimizer(options);
      return absl::OkStatus();
    });
  }

  absl::Status SetLearningRate(double lr) override {
    if (!std::isfinite(lr) || lr < 0) return BadInput("the learning rate must be finite and not negative, not ", lr);
    return Guarded([&] {
      optimizer_->SetLearningRate(lr);
      return absl::OkStatus();
    });
  }

  absl::Status SetParameter(std::string_view name, const at::Tensor& whole) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    if (whole.defined() ? whole.sizes() != at::IntArrayRef(info->shape) : info->FirstLocal() != nullptr)
      return BadInput(name, " needs a tensor of shape [", absl::StrJoin(info->shape, ", "), "]");
    return Guarded([&] {
      session_.Work("the setting of " + info->name);
      if (info->FirstLocal() != nullptr) SetLocalPart(*info, whole, *groups_.tensor);
      return absl::OkStatus();
    });
  }

  absl::Status Save(const std::filesystem::path& folder, const SaveOptions& options) override {
    SLUICE_RETURN_IF_ERROR(FinishSave());
    absl::StatusOr<Snapshot> snapshot = ShareOf(options);
    SLUICE_RETURN_IF_ERROR(snapshot.status());
    if (session_.rank() == 0) snapshot->files = options.files;
    SLUICE_RETURN_IF_ERROR(Guarded([&] {
      return saver_.Start(folder, *std::move(snapshot),
                          options.background ? SpareHostBytes(groups_, plan_, ranks_on_host_) : -1);
    }));
    return options.background ? absl::OkStatus() : FinishSave();
  }

  absl::StatusOr<Snapshot> Share(bool without_frozen) override { return ShareOf({.without_frozen = without_frozen}); }

  // Also waits for the device, so that the tensors can be copied.
  absl::StatusOr<Snapshot> ShareOf(const SaveOptions& options) {
    if (microbatches_in_step_ > 0)
      return absl::FailedPreconditionError("a checkpoint holds no gradients, so step or zero them first");
    absl::StatusOr<Snapshot> snapshot =
        CatchExceptions([&] { return State(options.weights_only).Share(steps_, options.without_frozen); });
    SLUICE_RETURN_IF_ERROR(AllReduceStatus(session_, snapshot.status()));
    SLUICE_RETURN_IF_ERROR(Guarded([&] {
      session_.Await("its device");
      return groups_.world->communicator().Synchronize();
    }));
    return snapshot;
  }

  absl::Status FinishSave() override { return saver_.Finish(); }
  bool saving() const override { return saver_.saving(); }

  absl::Status Restore(const Checkpoint& checkpoint, const LoadOptions& options) override {
    SLUICE_RETURN_IF_ERROR(
        AllReduceStatus(session_, CatchExceptions([&] { return State(options.weights_only).Check(checkpoint); })));
    SLUICE_RETURN_IF_ERROR(ZeroGradients());
    return Guarded([&] {
      State(options.weights_only).Restore(checkpoint);
      if (!options.weights_only) steps_ = checkpoint.manifest().step();
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Losses> FetchLosses() override {
    return Guarded([&] {
      session_.Await("the losses");
      return FetchScores(groups_, results_, losses_);
    });
  }

  absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    return Guarded([&]() -> absl::StatusOr<at::Tensor> {
      session_.Await("the parameter " + info->name);
      SLUICE_RETURN_IF_ERROR(replicas_->AllGatherRemainders());
      return FetchValue(groups_, *info, HasRemainder(*info));
    });
  }

  absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) override {
    SLUICE_ASSIGN_OR_RETURN(const ParameterInfo* info, local_->table.Find(name));
    if (!info->trainable) return at::Tensor();
    return Guarded([&]() -> absl::StatusOr<at::Tensor> {
      session_.Await("the gradient of " + info->name);
      SLUICE_RETURN_IF_ERROR(replicas_->FinishGradSyncAndGather());
      SLUICE_ASSIGN_OR_RETURN(
          at::Tensor gradient,
          FetchMeanGradient(groups_, *info, reduction_ == LossReduction::kMean ? terms_[1] : at::Tensor()));
      return gradient.defined() ? gradient.div_(LossFactor()) : gradient;
    });
  }

  absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() override {
    return Guarded([&]() -> absl::StatusOr<std::vector<RankStatistics>> {
      session_.Await("the other ranks' statistics");
      Communicator& world = groups_.world->communicator();
      SLUICE_RETURN_IF_ERROR(world.Synchronize());
      return GatherStatistics(world, {timer_.Take(), limiter_.TakePeak(), PeakMemoryBytes(options_.device)});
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
  // A refusal is the same on all ranks, and leaves the job running.
  absl::StatusOr<AdmittedBatch> Admit(const Batch& batch, bool forward_only) {
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> announced, Guarded([&] {
                              session_.SetStep(steps_ + 1);
                              session_.Await("the other replicas' batches");
                              return admission_->Announce(batch, forward_only);
                            }));
    return admission_->Admit(batch, announced);
  }

  // `earlier` counts the microbatches of the step's earlier calls.
  Pass MakePass(const AdmittedBatch& share, uint64_t seed, int64_t earlier) {
    return {*share.compiled, static_cast<int>(share.batch.size()), prefetcher_,
            [seed, first = earlier + share.first, this](int microbatch) {
              return MicrobatchKey(seed, steps_, first + microbatch);
            },
            layout_.savings};
  }

  // Returns a result for each microbatch of `batch`, which is `share` without its fillers.
  absl::StatusOr<std::vector<Stage::Result>> Run(const Batch& batch, const AdmittedBatch& share, const Pass& pass) {
    session_.Work("the preparation of a batch");
    Communicator& pipeline = groups_.pipeline->communicator();
    SLUICE_ASSIGN_OR_RETURN(const Batch whole,
                            side_inputs_.Share(pipeline, layout_.RankOfStage(0), needs_targets(), share.batch));
    prefetcher_.Load(whole, needs_inputs(), needs_targets());
    const absl::Cleanup unload = [&] {
      prefetcher_.Clear();
      for (const Parameter& parameter : local_->parameters) parameter.rounded.reset();
    };
    SLUICE_ASSIGN_OR_RETURN(std::vector<Stage::Result> results,
                            Execute({session_, pipeline, local_->stages, limiter_, timer_}, pass));
    results.resize(batch.size());
    for (size_t i = 0; i < batch.size() && losses_.has_own_weights() && needs_inputs(); ++i) {
      const std::vector<double> weights =
          losses_.KnownWeights({&batch[i], 1}, /*from_inputs=*/true, /*from_targets=*/false);
      results[i].AddTerms(Upload(at::tensor(weights), options_.device));
    }
    return results;
  }

  absl::Status CheckAdapters(bool wanted) const {
    return wanted || optional_adapters_
               ? absl::OkStatus()
               : BadInput("only a LoRA adapter without modules_to_save can be turned off, and this model has none");
  }

  Precision precision() const { return {options_.precision, options_.fp32_residual}; }
  bool HasRemainder(const ParameterInfo& info) const {
    return info.trainable && StoredDtype(info, bucketing_) != info.dtype;
  }

  // Launches the optimizer's step and what follows it, and then waits for the device, for the only time in the step.
  // Returns the totals on the CPU, and the learning rate.
  absl::StatusOr<std::pair<StepTotals, double>> Update(const StepTotals& totals) {
    Communicator& pipeline = groups_.pipeline->communicator();
    const at::Tensor& numbers = totals.numbers;
    const StepTotals on_host{numbers.is_cpu() ? numbers
                                              : at::empty(numbers.sizes(), at::dtype(at::kDouble).pinned_memory(true))
                                                    .copy_(numbers, /*non_blocking=*/true)};
    // A torch::optim optimizer cannot skip a step on the device, so the host must wait for the totals before calling
    // it.
    const bool waits_first = optimizer_->steps_owners_only();
    if (waits_first) SLUICE_RETURN_IF_ERROR(pipeline.Synchronize());
    const double lr =
        Timed("the optimizer step", [&] { return optimizer_->Step((waits_first ? on_host : totals).divisor()); });
    session_.Await("the other ranks' parameters");
    if (optimizer_->external() != nullptr) SLUICE_RETURN_IF_ERROR(optimizer_->external()->ShareWeights());
    if (waits_first) SLUICE_RETURN_IF_ERROR(BroadcastTiedWeights(pipeline, local_->table, /*trained_only=*/true));
    SLUICE_RETURN_IF_ERROR(replicas_->EndStep());
    if (const std::vector<at::Tensor> buffers = local_->Buffers(); options_.data > 1 && !buffers.empty())
      SLUICE_RETURN_IF_ERROR(BroadcastCoalesced(*groups_.data, buffers, /*root=*/0));
    if (!waits_first) SLUICE_RETURN_IF_ERROR(pipeline.Synchronize());
    return std::pair(on_host, lr);
  }

  double LossFactor() const { return loss_scale_ ? loss_scale_->factor : 1; }

  RankState State(bool weights_only) {
    return {groups_, local_->table, buckets_, weights_only ? nullptr : optimizer_.get(), loss_scale_};
  }

  void StartOptimizer(const OptimizerOptions& options) {
    session_.Work("the allocation of the optimizer's state");
    // `options` may belong to the old optimizer, which is freed first, since the two may not fit in memory together.
    const OptimizerOptions kept = options;  // NOLINT(performance-unnecessary-copy-initialization)
    optimizer_.reset();
    optimizer_ = std::make_unique<Optimizer>(buckets_, kept, groups_.data.get());
  }

  // Wraps the body of every public call: runs it on the rank's device and without autograd, and fails the job if it
  // fails.
  template <typename Body>
  std::invoke_result_t<Body> Guarded(const Body& body) {
    SLUICE_RETURN_IF_ERROR(session_.status());
    auto result = CatchExceptions([&] {
      const c10::DeviceGuard device(options_.device);
      const c10::NoGradGuard no_graph;
      return body();
    });
    if (!result.ok())
      return session_.Fail(WithRemedies(StatusOf(result), options_, admission_ && admission_->has_admitted()));
    session_.Idle();
    return result;
  }

  template <typename Body>
  std::invoke_result_t<Body> Timed(const std::string& what, const Body& body) {
    const NvtxRange range(what);
    session_.Work(what);
    timer_.Start(what);
    auto result = body();
    timer_.Stop();
    return result;
  }

  Session& session_;
  const PipelineOptions options_;
  const LossTable losses_;
  const bool optional_adapters_;
  const SideInputSharing side_inputs_;
  int ranks_on_host_ = 1;
  Plan plan_;
  const Layout& layout_ = plan_.layout;
  std::unique_ptr<LocalModel> local_;
  BucketOptions bucketing_;
  std::vector<Bucket> buckets_;
  std::unique_ptr<DataParallelReducer> replicas_;
  std::unique_ptr<StepReducer> reducer_;
  std::unique_ptr<Optimizer> optimizer_;
  std::optional<LossScale> loss_scale_;
  Saver saver_{groups_};
  std::optional<Generator> generator_;
  std::unique_ptr<Admission> admission_;
  Limiter limiter_;
  BusyTimer timer_;
  InputPrefetcher prefetcher_;
  int64_t steps_ = 0;
  // Since the last step: the sum of this rank's loss terms, and the number of microbatches on all replicas.
  at::Tensor terms_;
  int64_t microbatches_in_step_ = 0;
  // LossTable::KnownWeights() of the step's whole batch.
  std::vector<double> known_weights_;
  LossReduction reduction_ = LossReduction::kMean;
  // The results of the last ForwardBackward(), for FetchLosses().
  std::vector<Stage::Result> results_;
  // Declared last, so that the groups' transfers end before the memory above is freed.
  MeshGroups groups_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(Session& session, const Model& model,
                                                           const PipelineOptions& options) {
  auto pipeline = std::make_unique<RankPipeline>(session, model, options);
  SLUICE_RETURN_IF_ERROR(pipeline->Start(model));
  return pipeline;
}

}  // namespace sluice
