// Data parallelism: all-reduces gradients across the replicas, a bucket at a time. ZeRO-1 uses a reduce-scatter of the
// gradients and an all-gather of the updated weights instead.

#ifndef SLUICE_OPTIMIZER_DATA_PARALLEL_H_
#define SLUICE_OPTIMIZER_DATA_PARALLEL_H_

#include <vector>

#include "absl/status/status.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// One rank's communication with its data-parallel replicas. All calls are collective, and do nothing with one replica.
// `groups` and `buckets` must outlive this object.
class DataParallelReducer {
 public:
  DataParallelReducer(const MeshGroups& groups, const std::vector<Bucket>& buckets, BucketOptions options)
      : groups_(groups), buckets_(buckets), options_(std::move(options)), started_(buckets.size()) {}

  // Starts the asynchronous reduction of the buckets that are complete, now that `layer` and the later layers of its
  // stage have finished their last backward pass of the step.
  absl::Status StartFrom(int layer);

  // Starts reducing the remaining buckets and waits for all. The `stepped` range of every bucket then holds the summed
  // gradients.
  absl::Status FinishGradSync();
  // Like FinishGradSync(), but the whole of every bucket then holds the summed gradients, even under ZeRO.
  absl::Status FinishGradSyncAndGather();

  // Allows more gradient accumulation after a reduction. Each replica keeps the sums in its own shard and zeroes the
  // rest, so that the next reduction counts them once.
  absl::Status ResumeAccumulation();

  // Must follow the optimizer step. Under ZeRO, all-gathers the updated weights.
  absl::Status EndStep();
  // Under ZeRO, all-gathers the low 16 bits of the fp32 master weights. EndStep() leaves them out, because no forward
  // or backward pass reads them.
  absl::Status AllGatherRemainders();

 private:
  Group& ReplicasOf(const Bucket& bucket) const { return bucket.of_experts ? *groups_.expert_data : *groups_.data; }
  absl::Status Start(size_t index);
  absl::Status ShareShards(at::Tensor Bucket::* tensor);
  absl::Status Wait();

  const MeshGroups& groups_;
  const std::vector<Bucket>& buckets_;
  const BucketOptions options_;
  std::vector<bool> started_;
  std::vector<Work> unfinished_;
  // Whether the other replicas' shards of the summed gradients have been all-gathered.
  bool whole_ = false;
  bool remainders_shared_ = true;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_DATA_PARALLEL_H_
