#include "sluice/driver/service.h"

#include <utility>

#include "sluice/base/status.h"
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

absl::StatusOr<DriverCall> ReadBatch(DriverCall::Kind kind, grpc::internal::ReaderInterface<v1::BatchPiece>& stream) {
  v1::BatchPiece piece;
  if (!stream.Read(&piece) || !piece.has_batch()) return BadInput("the first piece must describe the batch");
  DriverCall order{kind, piece.batch().SerializeAsString(), piece.batch().call()};
  ValueReader reader(kMaxBatchBytes);
  for (const v1::Samples& samples : piece.batch().samples()) {
    Microbatch& entry = order.samples.emplace_back();
    SLUICE_ASSIGN_OR_RETURN(entry.input, reader.Add(samples.input()));
    SLUICE_ASSIGN_OR_RETURN(entry.target, reader.Add(samples.target()));
    if (!samples.has_weights()) continue;
    SLUICE_ASSIGN_OR_RETURN(const Value weights, reader.Add(samples.weights()));
    entry.target = c10::ivalue::Tuple::create(entry.target, weights);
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
