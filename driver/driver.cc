#include "sluice/driver/driver.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/driver/messages.h"
#include "sluice/driver/wire.h"
#include "sluice/proto/driver.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {
namespace {

using Stub = v1::Driver::Stub;

constexpr absl::Duration kLongestSilence = absl::Seconds(20);

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// A batch in wire form, kept so that it can be sent again on a retry.
struct Upload {
  static absl::StatusOr<Upload> Of(const DriverBatch& batch) {
    Upload upload;
    upload.batch.set_microbatches(batch.microbatches);
    v1::Clip& clip = *upload.batch.mutable_clip();
    clip.set_low(batch.clip.low);
    clip.set_high(batch.clip.high);
    clip.set_kl(batch.clip.kl);
    for (const Samples& entry : batch.entries) {
      v1::Samples& samples = *upload.batch.add_samples();
      SLUICE_RETURN_IF_ERROR(upload.values.Add(entry.input, *samples.mutable_input()));
      SLUICE_RETURN_IF_ERROR(upload.values.Add(entry.target, *samples.mutable_target()));
      for (const auto& [tensor, field] :
           {std::pair(entry.weights, &v1::Samples::mutable_weights),
            std::pair(entry.advantages, &v1::Samples::mutable_advantages),
            std::pair(entry.old_log_probabilities, &v1::Samples::mutable_old_log_probabilities),
            std::pair(entry.reference_log_probabilities, &v1::Samples::mutable_reference_log_probabilities)}) {
        v1::Value described;
        SLUICE_RETURN_IF_ERROR(upload.values.Add(tensor, described));
        if (described.has_tensor()) *(samples.*field)() = described.tensor();
      }
    }
    return upload;
  }

  template <typename Stream>
  void WriteTo(Stream& stream) const {
    v1::BatchPiece piece;
    *piece.mutable_batch() = batch;
    values.WritePieces([&](std::string_view data) {
      piece.set_data(data);
      return stream.Write(std::exchange(piece, {}));
    });
    stream.WritesDone();
  }

  v1::Batch batch;
  ValueWriter values;
};

template <typename Stream>
absl::Status Download(Stream& stream, Driver::Evaluation& result) {
  result = {};
  ValueReader reader(INT64_MAX);
  absl::Status status;
  for (v1::ResultPiece piece; stream.Read(&piece);) {
    if (piece.has_losses()) result.losses = FromMessage(piece.losses());
    for (const v1::Value& description : piece.values()) {
      const absl::StatusOr<Value> value = reader.Add(description);
      status.Update(value.status());
      result.outputs.push_back(value.value_or(Value()));
    }
    if (status.ok()) status = reader.Fill(piece.data());
  }
  SLUICE_RETURN_IF_ERROR(FromGrpc(stream.Finish()));
  return status.ok() ? reader.Finish() : status;
}

class GrpcDriver final : public Driver {
 public:
  explicit GrpcDriver(DriverOptions options) : options_(std::move(options)) {}

  absl::Status Start() {
    v1::ConnectReply reply;
    SLUICE_RETURN_IF_ERROR(
        CallWithRetry([&](grpc::ClientContext& context) { return FromGrpc(stub_->Connect(&context, {}, &reply)); }));
    call_.set_lease(reply.lease());
    steps_ = reply.steps();
    for (const v1::ConnectReply::Parameter& each : reply.parameters())
      parameters_.push_back(
          {each.name(), {each.tensor().shape().begin(), each.tensor().shape().end()}, each.trainable()});
    return absl::OkStatus();
  }

  const std::vector<Parameter>& parameters() const override { return parameters_; }
  int64_t steps() const override { return steps_; }

  absl::Status InitOptimizer(const OptimizerOptions& options) override {
    if (options.torch) return BadInput("a torch::optim optimizer cannot be sent to a job");
    return Unary(&Stub::InitOptimizer, ToMessage(options)).status();
  }

  absl::Status SetLearningRate(double lr) override {
    v1::SetLearningRateRequest request;
    request.set_lr(lr);
    return Unary(&Stub::SetLearningRate, request).status();
  }

  absl::StatusOr<Losses> ForwardBackward(const DriverBatch& batch, const BackwardOptions& options) override {
    SLUICE_ASSIGN_OR_RETURN(Upload upload, Upload::Of(batch));
    AssignSequence(upload.batch);
    upload.batch.set_more_before_step(options.more_before_step);
    upload.batch.set_reduction(options.reduction == LossReduction::kSum ? v1::Batch::SUM : v1::Batch::MEAN);
    v1::Losses reply;
    SLUICE_RETURN_IF_ERROR(CallWithRetry([&](grpc::ClientContext& context) {
      const auto stream = stub_->ForwardBackward(&context, &reply);
      upload.WriteTo(*stream);
      return FromGrpc(stream->Finish());
    }));
    return FromMessage(reply);
  }

  absl::StatusOr<Evaluation> Forward(const DriverBatch& batch, const ForwardOptions& options) override {
    SLUICE_ASSIGN_OR_RETURN(Upload upload, Upload::Of(batch));
    AssignSequence(upload.batch);
    upload.batch.set_skip_outputs(!options.outputs);
    upload.batch.set_skip_loss(!options.loss);
    upload.batch.set_without_adapters(!options.adapters);
    Evaluation result;
    SLUICE_RETURN_IF_ERROR(CallWithRetry([&](grpc::ClientContext& context) {
      const auto stream = stub_->Forward(&context);
      upload.WriteTo(*stream);
      return Download(*stream, result);
    }));
    return result;
  }

  absl::StatusOr<std::vector<Completion>> Generate(std::span<const Prompt> prompts,
                                                   const GenerateOptions& options) override {
    if (options.on_token) return BadInput("a driver gets whole sequences, so it takes no on_token");
    v1::GenerateRequest request = ToMessage(prompts, options);
    AssignSequence(request);
    std::vector<Completion> completions;
    SLUICE_RETURN_IF_ERROR(CallWithRetry([&](grpc::ClientContext& context) {
      completions.clear();
      const auto stream = stub_->Generate(&context, request);
      for (v1::Completion each; stream->Read(&each);) completions.push_back(FromMessage(each));
      return FromGrpc(stream->Finish());
    }));
    return completions;
  }

  absl::StatusOr<StepResult> Step() override { return StepWithMetrics({}); }

  absl::StatusOr<StepResult> StepWithMetrics(const std::map<std::string, double>& metrics) override {
    v1::Request request;
    for (const auto& [name, value] : metrics) {
      v1::Request::Metric& metric = *request.add_metrics();
      metric.set_name(name);
      metric.set_value(value);
    }
    SLUICE_ASSIGN_OR_RETURN(const v1::StepReply reply, Unary(&Stub::Step, request));
    steps_ = reply.step();
    return FromMessage(reply);
  }

  absl::Status ZeroGradients() override { return Unary(&Stub::ZeroGradients, v1::Request()).status(); }
  absl::StatusOr<at::Tensor> FetchParameter(const std::string& name) override {
    return Fetch(&Stub::FetchParameter, name);
  }
  absl::StatusOr<at::Tensor> FetchGradient(const std::string& name) override {
    return Fetch(&Stub::FetchGradient, name);
  }
  absl::Status Save() override { return Unary(&Stub::Save, v1::Request()).status(); }

  absl::Status Load(std::optional<int64_t> step) override {
    v1::LoadRequest request;
    if (step) request.set_step(*step);
    SLUICE_ASSIGN_OR_RETURN(const v1::CheckpointReply reply, Unary(&Stub::Load, request));
    steps_ = reply.steps();
    return absl::OkStatus();
  }

  absl::Status Finish() override { return Unary(&Stub::Finish, v1::Request()).status(); }

 private:
  template <typename Request>
  void AssignSequence(Request& request) {
    call_.set_sequence(call_.sequence() + 1);
    *request.mutable_call() = call_;
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*),
                              Request request) {
    AssignSequence(request);
    Reply reply;
    SLUICE_RETURN_IF_ERROR(CallWithRetry(
        [&](grpc::ClientContext& context) { return FromGrpc(((*stub_).*method)(&context, request, &reply)); }));
    return reply;
  }

  absl::StatusOr<at::Tensor> Fetch(decltype(&Stub::FetchParameter) method, const std::string& name) {
    v1::FetchRequest request;
    AssignSequence(request);
    request.set_name(name);
    Evaluation result;
    SLUICE_RETURN_IF_ERROR(CallWithRetry(
        [&](grpc::ClientContext& context) { return Download(*((*stub_).*method)(&context, request), result); }));
    if (result.outputs.size() != 1 || !result.outputs[0].isTensor())
      return absl::InternalError("the job sent no tensor");
    return result.outputs[0].toTensor();
  }

  absl::Status Redial() {
    job_ = {options_.address, options_.token, options_.tls};
    if (!options_.folder.empty()) {
      const absl::StatusOr<JobFile> file = JobFile::Read(options_.folder);
      if (!file.ok()) return absl::UnavailableError(file.status().message());
      if (job_.address.empty()) job_.address = file->address;
      if (job_.token.empty()) job_.token = file->token;
      if (job_.tls.empty()) job_.tls = file->tls;
    }
    SLUICE_RETURN_IF_ERROR(CheckTls(job_.tls));
    SLUICE_RETURN_IF_ERROR(CheckTokenText(job_.token));
    SLUICE_ASSIGN_OR_RETURN(const Address address, Address::Parse(job_.address));
    stub_ = v1::Driver::NewStub(Dial(address, job_.tls, std::min(options_.patience, kLongestSilence)));
    return absl::OkStatus();
  }

  // Repeats `attempt` while the job cannot be reached.
  absl::Status CallWithRetry(absl::FunctionRef<absl::Status(grpc::ClientContext&)> attempt) {
    if (gave_up_) return absl::FailedPreconditionError("an earlier call may or may not have run; connect again");
    for (std::optional<absl::Duration> lost;; absl::SleepFor(absl::Milliseconds(50))) {
      const absl::Duration start = MonotonicNow();
      absl::Status status = stub_ == nullptr ? Redial() : absl::OkStatus();
      if (status.ok()) {
        grpc::ClientContext context;
        AttachToken(context, job_.token);
        status = attempt(context);
      }
      if (absl::IsUnimplemented(status)) return BadInput("the job at ", job_.address, " was not started with --serve");
      // A restarted job may be at the same address before it has written its new token.
      const bool stale = absl::IsUnauthenticated(status) && options_.token.empty();
      if (!absl::IsUnavailable(status) && !absl::IsCancelled(status) && !stale) return status;
      stub_.reset();
      const absl::Duration now = MonotonicNow();
      // An attempt lasts this long only if the job was answering keepalive pings, so the patience period starts again.
      if (!lost || now - start > 3 * kLongestSilence) lost = now;
      if (now - *lost <= options_.patience) continue;
      gave_up_ = true;
      return absl::UnavailableError(
          absl::StrCat("no job answered within ", absl::FormatDuration(options_.patience), ": ", status.message()));
    }
  }

  const DriverOptions options_;
  JobFile job_;
  std::unique_ptr<Stub> stub_;
  v1::Call call_;
  bool gave_up_ = false;
  int64_t steps_ = 0;
  std::vector<Parameter> parameters_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Driver>> Driver::Connect(DriverOptions options) {
  const char* token = std::getenv(kTokenVariable);
  if (options.folder.empty() && options.token.empty() && token != nullptr) options.token = token;
  if (options.folder.empty() && (options.address.empty() || options.token.empty()))
    return BadInput("a driver needs the job's output folder, or its address and its token");
  auto driver = std::make_unique<GrpcDriver>(std::move(options));
  SLUICE_RETURN_IF_ERROR(driver->Start());
  return driver;
}

}  // namespace sluice
