#include "sluice/engine/state.h"

#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/engine/local_model.h"

namespace sluice {
namespace {

bool IsFrozen(const ParameterInfo& info) { return !info.trainable && !info.buffer; }

absl::Status Describe(const ParameterInfo& info, int parts, proto::Manifest::Tensor& tensor) {
  SLUICE_ASSIGN_OR_RETURN(const std::string dtype, SafetensorsName({info.name, info.dtype}));
  tensor.set_name(info.name);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(info.shape.begin(), info.shape.end());
  if (!info.partition || parts == 1) return absl::OkStatus();
  proto::Manifest::Tensor::Partition& partition = *tensor.mutable_partition();
  partition.set_dim(info.partition->dim);
  if (info.partition->first_section == 1) {
    partition.set_sections(info.partition->sections);
  } else {
    partition.set_first_section(static_cast<int>(info.partition->first_section));
    partition.set_other_sections(static_cast<int>(info.partition->sections - 1));
  }
  partition.set_unit(info.partition->unit);
  partition.set_parts(parts);
  return absl::OkStatus();
}

// Adds the state of an external optimizer, each tensor as one piece.
absl::Status AddExternalState(const Optimizer& optimizer, Snapshot& snapshot) {
  if (optimizer.external() == nullptr || !optimizer.external()->saves()) return absl::OkStatus();
  auto info = optimizer.external()->parameters().begin();
  for (const ExternalOptimizer::State& state : optimizer.options().external->Save()) {
    for (const auto& [slot, tensor] : state) {
      if (tensor.sizes() != at::IntArrayRef((*info)->shape) || tensor.scalar_type() != (*info)->dtype ||
          tensor.numel() == 0) {
        proto::Manifest::Slot& listed = *snapshot.manifest.add_slots();
        listed.set_name(slot);
        SLUICE_RETURN_IF_ERROR(
            Describe({(*info)->name, tensor.sizes().vec(), tensor.scalar_type()}, 1, *listed.mutable_layout()));
      }
      if (tensor.numel() == 0) continue;
      proto::Manifest::Piece& piece = *snapshot.manifest.add_pieces();
      piece.set_tensor((*info)->name);
      piece.set_slot(slot);
      piece.set_end(tensor.numel());
      snapshot.pieces.push_back({{tensor.contiguous().view(-1)}, tensor.scalar_type()});
    }
    ++info;
  }
  return absl::OkStatus();
}

void RestoreExternalState(const Optimizer& optimizer, const Checkpoint& checkpoint) {
  if (optimizer.external() == nullptr) return;
  std::vector<ExternalOptimizer::State> states;
  for (const ParameterInfo* info : optimizer.external()->parameters()) {
    ExternalOptimizer::State& state = states.emplace_back();
    for (const std::string& slot : checkpoint.SlotsOf(info->name)) state[slot] = checkpoint.Read(info->name, slot);
  }
  optimizer.options().external->Restore(states);
}

}  // namespace

absl::StatusOr<Snapshot> RankState::Share(int64_t step, bool without_frozen) const {
  Snapshot snapshot;
  proto::Manifest& manifest = snapshot.manifest;
  manifest.set_step(step);
  manifest.set_without_frozen(without_frozen);
  const int part = groups.tensor->rank();
  // Adds the elements `range` of a parameter or optimizer slot, if this rank is the one that saves them. `flat` starts
  // at the element `first`.
  const auto add = [&](const ParameterInfo& info, const std::string& slot, const StoredWeight& flat, int64_t first,
                       Range range) {
    if (range.size() <= 0 || info.owner() != groups.pipeline->rank() ||
        (part != 0 && info.IsReplicatedOver(Axis::kTensor)))
      return;
    proto::Manifest::Piece& piece = *manifest.add_pieces();
    piece.set_tensor(info.name);
    piece.set_slot(slot);
    piece.set_part(part);
    piece.set_start(range.start);
    piece.set_end(range.end);
    snapshot.pieces.push_back({flat.Slice(range.start - first, range.end - first), info.dtype});
  };
  for (const ParameterInfo& info : table.entries()) {
    if (without_frozen && IsFrozen(info)) continue;
    if (groups.world->rank() == 0)
      SLUICE_RETURN_IF_ERROR(Describe(info, groups.tensor->size(), *manifest.add_tensors()));
    if (info.trainable || info.FirstLocal() == nullptr) continue;
    const Group& copies = info.expert_rank ? *groups.expert_data : *groups.data;
    add(info, "", {info.FirstLocal()->value.contiguous()}, 0,
        EvenPart(info.local_numel(), copies.size(), copies.rank()));
  }
  for (const Bucket& bucket : buckets) {
    if (!bucket.values.defined()) continue;
    for (const Bucket::Member& member : bucket.members)
      add(*member.info, "", {bucket.values, bucket.remainders}, -member.range.start, member.ElementsIn(bucket.shard));
  }
  if (optimizer == nullptr) return snapshot;

  SLUICE_RETURN_IF_ERROR(optimizer->Slots().status());
  for (const Optimizer::StatePart& state : optimizer->State())
    add(*state.member->info, state.slot, {state.flat}, state.elements.start,
        state.member->ElementsIn(state.bucket->shard));
  SLUICE_RETURN_IF_ERROR(AddExternalState(*optimizer, snapshot));
  const Optimizer::Progress progress = optimizer->progress();
  proto::Manifest::Optimizer& saved = *manifest.mutable_optimizer();
  saved.set_steps(progress.steps);
  saved.set_updates(progress.updates);
  if (progress.fixed_lr) saved.set_fixed_lr(*progress.fixed_lr);
  if (loss_scale) {
    saved.set_loss_scale(loss_scale->factor);
    saved.set_good_steps(loss_scale->good_steps);
  }
  saved.mutable_rates()->insert(progress.rates.begin(), progress.rates.end());
  return snapshot;
}

absl::Status RankState::Check(const Checkpoint& checkpoint) const {
  const std::string folder = checkpoint.folder();
  for (const ParameterInfo& info : table.entries()) {
    const TensorInfo* stored = checkpoint.Find(info.name);
    if (stored == nullptr && IsFrozen(info) && checkpoint.manifest().without_frozen()) continue;
    if (stored == nullptr) return BadInput(folder, ": is of another model: it lacks ", info.name);
    if (stored->shape == info.shape && stored->dtype == info.dtype) continue;
    return BadInput(folder, ": is of another model: its ", info.name, " is ", c10::toString(stored->dtype), " [",
                    absl::StrJoin(stored->shape, ", "), "], not ", c10::toString(info.dtype), " [",
                    absl::StrJoin(info.shape, ", "), "]");
  }
  for (const TensorInfo& stored : checkpoint.tensors()) {
    if (!table.Find(stored.name).ok()) return BadInput(folder, ": is of another model: this one has no ", stored.name);
  }
  if (optimizer == nullptr) return absl::OkStatus();
  if (!checkpoint.manifest().has_optimizer())
    return BadInput(folder, ": holds only weights, so load it with weights_only");
  SLUICE_ASSIGN_OR_RETURN(const auto slots, optimizer->Slots());
  for (const auto& [info, slot] : slots) {
    const TensorInfo* stored = checkpoint.Find(info->name, slot);
    if (checkpoint.manifest().optimizer().updates() == 0 || info->numel() == 0 ||
        (stored != nullptr && (optimizer->external() != nullptr || stored->shape == info->shape)))
      continue;
    return BadInput(folder, ": was saved with another optimizer: it has no ", slot, " for ", info->name);
  }
  return absl::OkStatus();
}

void RankState::Restore(const Checkpoint& checkpoint) const {
  Session& session = groups.world->communicator().session();
  const Group& tensor = *groups.tensor;
  for (const ParameterInfo& info : table.entries()) {
    if (info.FirstLocal() == nullptr || checkpoint.Find(info.name) == nullptr) continue;
    session.Work("the loading of " + info.name);
    SetLocalPart(info, checkpoint.Read(info.name), tensor);
  }
  if (optimizer == nullptr) return;

  const proto::Manifest::Optimizer& saved = checkpoint.manifest().optimizer();
  if (loss_scale) loss_scale = saved.loss_scale() > 0 ? LossScale{saved.loss_scale(), saved.good_steps()} : LossScale();
  optimizer->Reset({saved.steps(),
                    saved.updates(),
                    saved.has_fixed_lr() ? std::optional(saved.fixed_lr()) : std::nullopt,
                    {saved.rates().begin(), saved.rates().end()}});
  RestoreExternalState(*optimizer, checkpoint);
  for (const Optimizer::StatePart& state : optimizer->State()) {
    const ParameterInfo& info = *state.member->info;
    if (checkpoint.Find(info.name, state.slot) == nullptr) continue;
    session.Work(absl::StrCat("the loading of the ", state.slot, " of ", info.name));
    const at::Tensor whole = checkpoint.Read(info.name, state.slot);
    const at::Tensor part = info.partition ? info.partition->PartOf(whole, tensor.rank(), tensor.size()) : whole;
    state.flat.copy_(Within(part.flatten(), state.elements));
  }
}

}  // namespace sluice
