#include "sluice/driver/service.h"

#include <utility>

#include "sluice/base/status.h"
#include "sluice/nn/clipped_loss.h"
#include "sluice/proto/driver.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"

namespace sluice {
namespace {

using enum DriverCall::Kind;
using Context = grpc::ServerContext;
using Pieces = grpc::internal::WriterInterface<v1::ResultPiece>;

constexpr int64_t kMaxBatchBytes = int64_t{8} << 30;
// gRPC drops a status whose message does not fit its metadata.
constexpr size_t kMaxStatusBytes = 2000;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message().substr(0, kMaxStatusBytes))};
}

// The tensors are filled later, by `reader`.
absl::StatusOr<Microbatch> ReadEntry(const v1::Samples& samples, const v1::Clip& clip, ValueReader& reader) {
  SLUICE_ASSIGN_OR_RETURN(const Value input, reader.Add(samples.input()));
  SLUICE_ASSIGN_OR_RETURN(const Value target, reader.Add(samples.target()));
  ClippedTarget clipped{.options = {.kl = clip.kl()}};
  if (clip.has_low()) clipped.options.low = clip.low();
  if (clip.has_high()) clipped.options.high = clip.high();
  const auto read = [&](bool given, const v1::Tensor& description, at::Tensor& tensor) {
    if (!given) return absl::OkStatus();
    SLUICE_ASSIGN_OR_RETURN(const Value value, reader.Add(description));
    tensor = value.toTensor();
    return absl::OkStatus();
  };
  SLUICE_RETURN_IF_ERROR(read(samples.has_weights(), samples.weights(), clipped.weights));
  SLUICE_RETURN_IF_ERROR(read(samples.has_advantages(), samples.advantages(), clipped.advantages));
  SLUICE_RETURN_IF_ERROR(
      read(samples.has_old_log_probabilities(), samples.old_log_probabilities(), clipped.old_log_probabilities));
  SLUICE_RETURN_IF_ERROR(read(samples.has_reference_log_probabilities(), samples.reference_log_probabilities(),
                              clipped.reference_log_probabilities));
  if (samples.has_advantages()) {
    if (!target.isTensor()) return BadInput("advantages need a target that is a tensor of tokens");
    clipped.tokens = target.toTensor();
    return Microbatch{input, clipped.Pack()};
  }
  if (samples.has_old_log_probabilities() || samples.has_reference_log_probabilities())
    return BadInput("old and reference log-probabilities are for the clipped loss, which needs advantages");
  return Microbatch{input, samples.has_weights() ? Value(c10::ivalue::Tuple::create(target, clipped.weights)) : target};
}

absl::StatusOr<DriverCall> ReadBatch(DriverCall::Kind kind, grpc::internal::ReaderInterface<v1::BatchPiece>& stream) {
  v1::BatchPiece piece;
  if (!stream.Read(&piece) || !piece.has_batch()) return BadInput("the first piece must describe the batch");
  DriverCall order{kind, piece.batch().SerializeAsString(), piece.batch().call()};
  ValueReader reader(kMaxBatchBytes);
  for (const v1::Samples& samples : piece.batch().samples()) {
    SLUICE_ASSIGN_OR_RETURN(order.samples.emplace_back(), ReadEntry(samples, piece.batch().clip(), reader));
  }
  SLUICE_RETURN_IF_ERROR(reader.Fill(piece.data()));
  while (stream.Read(&piece)) {
    if (piece.has_batch()) return BadInput("only the first piece may describe the batch");
    SLUICE_RETURN_IF_ERROR(reader.Fill(piece.data()));
  }
  SLUICE_RETURN_IF_ERROR(reader.Finish());
  order.hash = reader.Hash();
  return order;
}

class Service final : public DriverService, public v1::Driver::Service {
 public:
  grpc::Service& Open(const std::string& token) override {
    token_ = token;
    return *this;
  }

  grpc::Status Connect(Context* context, const v1::ConnectRequest* /*request*/, v1::ConnectReply* reply) override {
    return Handle(*context, [] { return DriverCall{kConnect}; }, *reply);
  }
  grpc::Status InitOptimizer(Context* context, const v1::InitOptimizerRequest* request, v1::Done* reply) override {
    return Simple(*context, kInitOptimizer, *request, *reply);
  }
  grpc::Status SetLearningRate(Context* context, const v1::SetLearningRateRequest* request, v1::Done* reply) override {
    return Simple(*context, kSetLearningRate, *request, *reply);
  }
  grpc::Status ForwardBackward(Context* context, grpc::ServerReader<v1::BatchPiece>* stream,
                               v1::Losses* reply) override {
    return Handle(*context, [&] { return ReadBatch(kForwardBackward, *stream); }, *reply);
  }
  grpc::Status Forward(Context* context, grpc::ServerReaderWriter<v1::ResultPiece, v1::BatchPiece>* stream) override {
    return Handle<Pieces>(*context, [&] { return ReadBatch(kForward, *stream); }, *stream);
  }
  grpc::Status Generate(Context* context, const v1::GenerateRequest* request,
                        grpc::ServerWriter<v1::Completion>* stream) override {
    return Simple(*context, kGenerate, *request, *stream);
  }
  grpc::Status Step(Context* context, const v1::Request* request, v1::StepReply* reply) override {
    return Simple(*context, kStep, *request, *reply);
  }
  grpc::Status ZeroGradients(Context* context, const v1::Request* request, v1::Done* reply) override {
    return Simple(*context, kZeroGradients, *request, *reply);
  }
  grpc::Status FetchParameter(Context* context, const v1::FetchRequest* request,
                              grpc::ServerWriter<v1::ResultPiece>* stream) override {
    return Simple<Pieces>(*context, kFetchParameter, *request, *stream);
  }
  grpc::Status FetchGradient(Context* context, const v1::FetchRequest* request,
                             grpc::ServerWriter<v1::ResultPiece>* stream) override {
    return Simple<Pieces>(*context, kFetchGradient, *request, *stream);
  }
  grpc::Status Save(Context* context, const v1::Request* request, v1::CheckpointReply* reply) override {
    return Simple(*context, kSave, *request, *reply);
  }

  grpc::Status Load(Context* context, const v1::LoadRequest* request, v1::CheckpointReply* reply) override {
    return Simple(*context, kLoad, *request, *reply);
  }

  grpc::Status Finish(Context* context, const v1::Request* request, v1::Done* reply) override {
    return Simple(*context, kFinish, *request, *reply);
  }

 private:
  static void Deliver(const DriverReply& answer, google::protobuf::Message& reply) {
    (void)reply.ParseFromString(answer.reply);
  }

  static void Deliver(const DriverReply& answer, grpc::ServerWriter<v1::Completion>& stream) {
    for (const v1::Completion& completion : answer.completions) stream.Write(completion);
  }

  static void Deliver(const DriverReply& answer, Pieces& stream) {
    v1::ResultPiece piece;
    Deliver(answer, piece);
    answer.values.WritePieces([&](std::string_view data) {
      piece.set_data(data);
      return stream.Write(std::exchange(piece, {}));
    });
  }

  template <typename Sink>
  grpc::Status Handle(const Context& context, absl::FunctionRef<absl::StatusOr<DriverCall>()> read, Sink& sink) {
    if (grpc::Status admitted = CheckToken(context, token_); !admitted.ok()) return admitted;
    absl::StatusOr<DriverCall> order = read();
    if (!order.ok()) return ToGrpc(BadInput(order.status().message()));
    const SharedAnswer answer = queue().Ask(*std::move(order));
    if (answer.ok()) Deliver(**answer, sink);
    return ToGrpc(answer.status());
  }

  template <typename Sink, typename Request>
  grpc::Status Simple(const Context& context, DriverCall::Kind kind, const Request& request, Sink& sink) {
    return Handle(context, [&] { return DriverCall{kind, request.SerializeAsString(), request.call()}; }, sink);
  }

  std::string token_;
};

}  // namespace

std::shared_ptr<DriverService> DriverService::New() { return std::make_shared<Service>(); }

}  // namespace sluice
