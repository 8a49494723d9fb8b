#include "sluice/driver/dispatch.h"

#include <algorithm>
#include <utility>

#include "c10/core/DeviceGuard.h"
#include "sluice/base/status.h"
#include "sluice/comm/sharding/mesh.h"
#include "sluice/comm/value_codec.h"
#include "sluice/nn/clipped_loss.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr char kLabel[] = "the driver's call";
constexpr int kMaxMicrobatches = 65536;
// A request goes to the other ranks inside a message's header.
constexpr size_t kMaxRequestBytes = 128 << 20;

absl::Status CheckWeights(const at::Tensor& weights, bool averaged) {
  if (!weights.is_floating_point() || !weights.isfinite().all().item<bool>())
    return BadInput("the weights must be finite floating-point numbers");
  if (averaged && weights.lt(0).any().item<bool>())
    return BadInput("negative weights need the loss summed, not averaged");
  return absl::OkStatus();
}

absl::StatusOr<Batch> CutEntry(const DriverCall& order, const v1::Batch& request, int index, int microbatches,
                               const MicrobatchCheck& check, bool takes_advantages) {
  const Microbatch& entry = order.samples[index];
  const bool trains = order.kind == DriverCall::Kind::kForwardBackward;
  if (request.samples(index).has_weights()) {
    SLUICE_RETURN_IF_ERROR(CheckWeights(entry.target.toTupleRef().elements()[1].toTensor(),
                                        trains && request.reduction() == v1::Batch::MEAN));
  }
  if (request.samples(index).has_advantages() && !takes_advantages)
    return BadInput("this model's loss takes no advantages");
  // Check the entry before splitting it, so that an error message shows the shapes that the driver sent.
  if (check) SLUICE_RETURN_IF_ERROR(check(entry, trains || !request.skip_loss()));
  return microbatches == 1 ? Batch{entry} : SplitBatch(entry.input, entry.target, microbatches);
}

Command CommandOf(const Value& value) {
  const auto& items = value.toTupleRef().elements();
  Command command{static_cast<DriverCall::Kind>(items[0].toInt()), items[1].toStringRef()};
  for (size_t i = 2; i < items.size(); i += 2) command.batch.push_back({items[i], items[i + 1]});
  return command;
}

}  // namespace

absl::StatusOr<CutBatch> Cut(const DriverCall& order, const Pipeline& pipeline, const MicrobatchCheck& check) {
  CutBatch cut;
  if (order.request.size() > kMaxRequestBytes) return BadInput("a request may have at most 128 MiB");
  if (order.kind != DriverCall::Kind::kForwardBackward && order.kind != DriverCall::Kind::kForward) return cut;
  v1::Batch request;
  if (!request.ParseFromString(order.request) || request.samples().empty()) return BadInput("the batch has no samples");
  if (!v1::Batch::Reduction_IsValid(request.reduction())) return BadInput("the reduction is unknown");
  if (request.microbatches() < 0) return BadInput("microbatches must not be negative");
  const bool takes_advantages = std::ranges::count(pipeline.metric_names(), kClipFraction) > 0;
  const int replicas = pipeline.groups().data->size();
  const int each = request.microbatches() > 0
                       ? request.microbatches()
                       : std::max(1, pipeline.plan().layout.planned_microbatches * replicas / request.samples_size());
  for (int index = 0; index < request.samples_size(); ++index) {
    const absl::StatusOr<Batch> parts = CatchExceptions(
        [&] { return CutEntry(order, request, index, std::min(each, kMaxMicrobatches), check, takes_advantages); });
    if (!parts.ok())
      return BadInput(request.samples_size() == 1 ? "" : absl::StrCat("entry ", index, ": "), parts.status().message());
    cut.microbatches.insert(cut.microbatches.end(), parts->begin(), parts->end());
    cut.counts.push_back(parts->size());
    if (cut.microbatches.size() > kMaxMicrobatches)
      return BadInput("a call takes at most ", kMaxMicrobatches, " microbatches");
  }
  return cut;
}

absl::StatusOr<Command> SendCommand(const Pipeline& pipeline, const DriverCall& order, const Batch& microbatches) {
  const MeshGroups& groups = pipeline.groups();
  Communicator& world = groups.world->communicator();
  const c10::DeviceGuard on_device(world.device());
  const Layout& layout = pipeline.plan().layout;
  const int replicas = groups.data->size();
  SLUICE_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Make(world.size(), replicas, groups.tensor->size()));
  // NCCL carries only device memory.
  const auto upload = [&](const at::Tensor& tensor) { return tensor.to(world.device()); };
  // Token targets stay on the CPU and travel in the message header, so that the LM head's host code can see which
  // tokens have a target.
  constexpr size_t kMostHostBytes = 16 << 20;
  size_t host_bytes = 0;
  const auto upload_target = [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kLong && (host_bytes += tensor.nbytes()) <= kMostHostBytes ? tensor
                                                                                                  : upload(tensor);
  };
  world.session().Await("the other ranks to take the driver's call");
  for (int rank = 1; rank < world.size(); ++rank) {
    host_bytes = 0;
    const int place = mesh.RankIn(Axis::kPipeline, rank);
    std::vector<Value> items = {static_cast<int64_t>(order.kind), order.request};
    for (const Microbatch& data : ShareOf(microbatches, mesh.RankIn(Axis::kData, rank), replicas)) {
      items.push_back(place == layout.RankOfStage(0) ? MapTensors(data.input, upload) : Value());
      items.push_back(place == layout.RankOfStage(layout.stages() - 1) ? MapTensors(data.target, upload_target)
                                                                       : Value());
    }
    SLUICE_RETURN_IF_ERROR(SendValue(world, rank, kLabel, c10::ivalue::Tuple::create(std::move(items))));
  }
  SLUICE_RETURN_IF_ERROR(world.Flush());
  return Command{order.kind, order.request, ShareOf(microbatches, 0, replicas)};
}

absl::StatusOr<Command> ReceiveCommand(const Pipeline& pipeline) {
  Communicator& world = pipeline.groups().world->communicator();
  const c10::DeviceGuard on_device(world.device());
  world.session().Await(kLabel);
  SLUICE_ASSIGN_OR_RETURN(const Value value, ReceiveValue(world, 0, kLabel));
  return CommandOf(value);
}

}  // namespace sluice
