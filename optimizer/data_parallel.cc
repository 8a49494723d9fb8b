#include "sluice/optimizer/data_parallel.h"

#include <utility>

#include "sluice/base/status.h"

namespace sluice {

absl::Status DataParallelReducer::StartFrom(int layer) {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (buckets_[i].first_layer >= layer && buckets_[i].stage == options_.stages[layer])
      SLUICE_RETURN_IF_ERROR(Start(i));
  }
  return absl::OkStatus();
}

absl::Status DataParallelReducer::FinishGradSync() {
  for (size_t i = 0; i < buckets_.size(); ++i) SLUICE_RETURN_IF_ERROR(Start(i));
  return Wait();
}

absl::Status DataParallelReducer::FinishGradSyncAndGather() {
  SLUICE_RETURN_IF_ERROR(FinishGradSync());
  return std::exchange(whole_, true) ? absl::OkStatus() : ShareShards(&Bucket::gradients);
}

absl::Status DataParallelReducer::ResumeAccumulation() {
  SLUICE_RETURN_IF_ERROR(Wait());
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (!started_[i]) continue;
    buckets_[i].gradients.slice(0, 0, buckets_[i].shard.start).zero_();
    buckets_[i].gradients.slice(0, buckets_[i].shard.end).zero_();
    started_[i] = false;
  }
  whole_ = false;
  return absl::OkStatus();
}

absl::Status DataParallelReducer::EndStep() {
  started_.assign(started_.size(), false);
  whole_ = false;
  remainders_shared_ = false;
  return ShareShards(&Bucket::values);
}

absl::Status DataParallelReducer::AllGatherRemainders() {
  return std::exchange(remainders_shared_, true) ? absl::OkStatus() : ShareShards(&Bucket::remainders);
}

absl::Status DataParallelReducer::Start(size_t index) {
  Group& group = ReplicasOf(buckets_[index]);
  if (group.size() == 1 || started_[index]) return absl::OkStatus();
  started_[index] = true;
  const at::Tensor& gradients = buckets_[index].gradients;
  SLUICE_ASSIGN_OR_RETURN(
      Work work, group.Start(options_.zero ? ReduceScatter({gradients}, Within(gradients, buckets_[index].shard))
                                           : AllReduce(gradients)));
  unfinished_.push_back(std::move(work));
  return absl::OkStatus();
}

absl::Status DataParallelReducer::ShareShards(at::Tensor Bucket::* tensor) {
  if (!options_.zero) return absl::OkStatus();
  for (const Bucket& bucket : buckets_) {
    const at::Tensor& flat = bucket.*tensor;
    Group& group = ReplicasOf(bucket);
    if (!flat.defined() || group.size() == 1) continue;
    // Offloaded remainders pass through the device.
    const at::Tensor on_device = flat.to(group.device());
    SLUICE_RETURN_IF_ERROR(group.Run(AllGather(Within(on_device, bucket.shard), {on_device})));
    if (on_device.is_same(flat)) continue;
    SLUICE_RETURN_IF_ERROR(group.communicator().Synchronize());
    flat.copy_(on_device);
  }
  return absl::OkStatus();
}

absl::Status DataParallelReducer::Wait() {
  for (const Work& work : std::exchange(unfinished_, {})) SLUICE_RETURN_IF_ERROR(work());
  return absl::OkStatus();
}

}  // namespace sluice
