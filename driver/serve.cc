#include "sluice/driver/serve.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/driver/dispatch.h"
#include "sluice/driver/lease.h"
#include "sluice/driver/messages.h"
#include "sluice/driver/service.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

template <typename Message>
Message Parse(const Command& command) {
  Message message;
  TORCH_CHECK(message.ParseFromString(command.request), "received a damaged request");
  return message;
}

absl::StatusOr<std::map<std::string, double>> DriverMetrics(const v1::Request& request,
                                                            const std::vector<std::string>& taken) {
  constexpr int kMost = 256;
  if (request.metrics_size() > kMost) return BadInput("a step takes at most ", kMost, " metrics");
  std::map<std::string, double> metrics;
  for (const v1::Request::Metric& metric : request.metrics()) {
    const std::string& name = metric.name();
    if (name.empty() || name.size() > kMost) return BadInput("a metric's name must have 1 to ", kMost, " bytes");
    if (std::ranges::count(taken, name) > 0 || !metrics.emplace(name, metric.value()).second)
      return BadInput("there is a metric named ", name, " already; choose another name");
  }
  return metrics;
}

// A driver retries after kUnavailable, and so learns from the restarted job which step it is back at.
absl::Status ForDriver(const Session& session, const absl::Status& failure) {
  const bool restarts = IsRestartable(failure) && session.options().restarts && session.options().restarts();
  return {restarts ? absl::StatusCode::kUnavailable : absl::StatusCode::kAborted, failure.message()};
}

class Server {
 public:
  Server(Pipeline& pipeline, const ServeOptions& options)
      : pipeline_(pipeline), session_(pipeline.session()), options_(options) {}

  absl::Status Lead(CallQueue& queue) {
    const std::shared_ptr<void> subscription =
        session_.OnFailure([&](const absl::Status& failure) { queue.Close(ForDriver(session_, failure)); });
    while (!finished_) {
      session_.Standby("a driver's call");
      SLUICE_ASSIGN_OR_RETURN(const DriverCall order, Next(queue));
      if (order.kind == DriverCall::Kind::kStop) {
        queue.Close(order.request == kRegroupReason ? absl::UnavailableError("the job is taking in a worker")
                                                    : absl::AbortedError("the job was stopped by " + order.request));
        return Fulfil(order).status();
      }
      session_.Work("the checking of a driver's call");
      std::optional<SharedAnswer> answer;
      if (order.kind != DriverCall::Kind::kConnect) answer = leases_.Intercept(order, pipeline_.steps());
      if (!answer) {
        answer = Fulfil(order);
        SLUICE_RETURN_IF_ERROR(session_.status());
        leases_.Remember(*answer);
      }
      queue.Reply(*std::move(answer));
    }
    return absl::OkStatus();
  }

  absl::Status Follow() {
    while (!finished_) {
      SLUICE_ASSIGN_OR_RETURN(const Command command, ReceiveCommand(pipeline_));
      // Rank 0 gets the same refusal, and answers for all.
      Run(command, {}).IgnoreError();
      SLUICE_RETURN_IF_ERROR(session_.status());
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<DriverCall> Next(CallQueue& queue) const {
    while (true) {
      if (const std::optional<std::string> reason = options_.reason_to_stop ? options_.reason_to_stop() : std::nullopt)
        return DriverCall{DriverCall::Kind::kStop, *reason};
      SLUICE_ASSIGN_OR_RETURN(std::optional<DriverCall> order, queue.Take(absl::Milliseconds(50)));
      if (order) return *std::move(order);
    }
  }

  SharedAnswer Fulfil(const DriverCall& order) {
    SLUICE_ASSIGN_OR_RETURN(const CutBatch cut, Cut(order, pipeline_, options_.check));
    const absl::StatusOr<Command> command = SendCommand(pipeline_, order, cut.microbatches);
    if (!command.ok()) return session_.Fail(command.status());
    SLUICE_ASSIGN_OR_RETURN(DriverReply answer, Run(*command, cut));
    return std::make_shared<const DriverReply>(std::move(answer));
  }

  // Runs a command on this rank. `cut` is empty except on rank 0, and only rank 0's answer goes to the driver.
  absl::StatusOr<DriverReply> Run(const Command& command, const CutBatch& cut) {
    using enum DriverCall::Kind;
    switch (command.kind) {
      case kConnect:
        return Connect();
      case kInitOptimizer: {
        SLUICE_ASSIGN_OR_RETURN(OptimizerOptions options, FromMessage(Parse<v1::InitOptimizerRequest>(command)));
        options.shard = pipeline_.options().optimizer.shard;
        return Done(pipeline_.SetOptimizer(options));
      }
      case kSetLearningRate:
        return Done(pipeline_.SetLearningRate(Parse<v1::SetLearningRateRequest>(command).lr()));
      case kForwardBackward:
        return ForwardBackward(command, cut);
      case kForward:
        return Forward(command, cut);
      case kGenerate:
        return Generate(command);
      case kStep:
        return Step(command);
      case kZeroGradients:
        return Done(pipeline_.ZeroGradients());
      case kFetchParameter:
      case kFetchGradient:
        return Fetch(command);
      case kSave:
      case kLoad:
        return SaveOrLoad(command);
      case kStop:
        if (options_.on_stop) options_.on_stop(command.request);
        finished_ = true;
        break;
      case kFinish:
        if (options_.on_finish) SLUICE_RETURN_IF_ERROR(AllReduceStatus(session_, options_.on_finish()));
        finished_ = true;
    }
    return DriverReply();
  }

  static absl::StatusOr<DriverReply> Done(const absl::Status& status) {
    SLUICE_RETURN_IF_ERROR(status);
    return DriverReply();
  }

  absl::StatusOr<DriverReply> Connect() {
    SLUICE_RETURN_IF_ERROR(pipeline_.ZeroGradients());
    v1::ConnectReply reply;
    reply.set_lease(leases_.Grant());
    reply.set_steps(pipeline_.steps());
    for (const ParameterInfo& info : pipeline_.parameters().entries()) {
      v1::ConnectReply::Parameter& parameter = *reply.add_parameters();
      parameter.set_name(info.name);
      parameter.set_trainable(info.trainable);
      DescribeTensor(info.dtype, info.shape, *parameter.mutable_tensor());
    }
    return DriverReply{reply.SerializeAsString()};
  }

  absl::StatusOr<DriverReply> ForwardBackward(const Command& command, const CutBatch& cut) {
    const absl::Duration start = MonotonicNow();
    const auto request = Parse<v1::Batch>(command);
    if (request.without_adapters()) return BadInput("only a forward pass can leave out the adapter");
    const LossReduction reduction = request.reduction() == v1::Batch::SUM ? LossReduction::kSum : LossReduction::kMean;
    SLUICE_RETURN_IF_ERROR(pipeline_.ForwardBackward(command.batch, {request.more_before_step(), reduction}));
    SLUICE_ASSIGN_OR_RETURN(const Losses losses, pipeline_.FetchLosses());
    if (session_.rank() == 0 && options_.on_batch) options_.on_batch(cut.microbatches);
    spent_ += MonotonicNow() - start;
    return DriverReply{ToMessage(losses).SerializeAsString()};
  }

  absl::StatusOr<DriverReply> Forward(const Command& command, const CutBatch& cut) {
    const auto request = Parse<v1::Batch>(command);
    const ForwardOptions options{
        .outputs = !request.skip_outputs(), .loss = !request.skip_loss(), .adapters = !request.without_adapters()};
    SLUICE_ASSIGN_OR_RETURN(const Evaluation evaluation, pipeline_.Forward(command.batch, options));
    DriverReply answer;
    v1::ResultPiece first;
    if (!request.skip_loss()) *first.mutable_losses() = ToMessage(evaluation.losses);
    std::span<const Value> rest = evaluation.outputs;
    for (size_t entry = 0; !rest.empty(); rest = rest.subspan(cut.counts[entry++])) {
      SLUICE_ASSIGN_OR_RETURN(const Value joined, JoinSamples(rest.first(cut.counts[entry])));
      SLUICE_RETURN_IF_ERROR(answer.values.Add(joined, *first.add_values()));
    }
    answer.reply = first.SerializeAsString();
    return answer;
  }

  absl::StatusOr<DriverReply> Generate(const Command& command) {
    const auto [prompts, options] = FromMessage(Parse<v1::GenerateRequest>(command));
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Completion> completions, pipeline_.Generate(prompts, options));
    DriverReply answer;
    for (const Completion& completion : completions) answer.completions.push_back(ToMessage(completion));
    return answer;
  }

  absl::StatusOr<DriverReply> Step(const Command& command) {
    const absl::Duration start = MonotonicNow();
    SLUICE_ASSIGN_OR_RETURN(auto own, DriverMetrics(Parse<v1::Request>(command), pipeline_.metric_names()));
    SLUICE_ASSIGN_OR_RETURN(StepResult result, pipeline_.Step());
    result.metrics.merge(own);
    const absl::Duration spent = std::exchange(spent_, {}) + MonotonicNow() - start;
    const absl::Status told = options_.on_step ? options_.on_step(result, spent) : absl::OkStatus();
    if (!told.ok()) return session_.Fail(told);
    return DriverReply{ToMessage(result).SerializeAsString()};
  }

  absl::StatusOr<DriverReply> SaveOrLoad(const Command& command) {
    const bool saves = command.kind == DriverCall::Kind::kSave;
    if (saves ? !options_.on_save : !options_.on_load)
      return absl::FailedPreconditionError("this job keeps no checkpoints");
    const auto request = saves ? v1::LoadRequest() : Parse<v1::LoadRequest>(command);
    const absl::Status status = AllReduceStatus(
        session_, saves ? options_.on_save()
                        : options_.on_load(request.has_step() ? std::optional(request.step()) : std::nullopt));
    // To a driver, DATA_LOSS means that the job was restarted.
    SLUICE_RETURN_IF_ERROR(absl::IsDataLoss(status) ? absl::FailedPreconditionError(status.message()) : status);
    v1::CheckpointReply reply;
    reply.set_steps(pipeline_.steps());
    return DriverReply{reply.SerializeAsString()};
  }

  absl::StatusOr<DriverReply> Fetch(const Command& command) {
    const std::string name = Parse<v1::FetchRequest>(command).name();
    const bool gradient = command.kind == DriverCall::Kind::kFetchGradient;
    SLUICE_ASSIGN_OR_RETURN(const at::Tensor tensor,
                            gradient ? pipeline_.FetchGradient(name) : pipeline_.FetchParameter(name));
    if (!tensor.defined()) return BadInput(name, " is not trained, so it has no gradient");
    DriverReply answer;
    v1::ResultPiece first;
    SLUICE_RETURN_IF_ERROR(answer.values.Add(tensor, *first.add_values()));
    answer.reply = first.SerializeAsString();
    return answer;
  }

  Pipeline& pipeline_;
  Session& session_;
  const ServeOptions& options_;
  Leases leases_;
  // The time spent in ForwardBackward calls since the last step.
  absl::Duration spent_;
  bool finished_ = false;
};

}  // namespace

std::shared_ptr<HostedService> NewDriverService() { return DriverService::New(); }

absl::Status ServeDriver(Pipeline& pipeline, const ServeOptions& options) {
  Session& session = pipeline.session();
  auto* service = dynamic_cast<DriverService*>(session.options().service.get());
  const absl::Status status = CatchExceptions([&] {
    Server server(pipeline, options);
    if (session.rank() != 0) return server.Follow();
    if (service == nullptr)
      return BadInput("to serve, join the job with NewDriverService() as SessionOptions::service");
    return server.Lead(service->queue());
  });
  absl::Status outcome = status.ok() ? status : session.Fail(status);
  if (service != nullptr)
    service->queue().Close(outcome.ok() ? absl::AbortedError("the job has finished") : ForDriver(session, outcome));
  return outcome;
}

}  // namespace sluice
