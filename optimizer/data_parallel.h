// Data parallelism: sums gradients over the replicas, a bucket at a time.

#ifndef SLUICE_OPTIMIZER_DATA_PARALLEL_H_
#define SLUICE_OPTIMIZER_DATA_PARALLEL_H_

#include <vector>

#include "absl/status/status.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// All calls are collective, and with one replica do nothing. The arguments must outlive it.
class Replicas {
 public:
  Replicas(Group& group, const std::vector<Bucket>& buckets, BucketOptions options)
      : group_(group), buckets_(buckets), options_(std::move(options)), started_(buckets.size()) {}

  // Starts on the buckets that are complete, now that `layer` and those after it in its stage are done for this step.
  absl::Status StartFrom(int layer);

  // Starts on the rest and waits for all. The `stepped` range of every bucket then holds the sum.
  absl::Status FinishSums();
  // The same, but for the whole of every bucket.
  absl::Status FinishWholeSums();

  // Lets more gradients be added after sums were taken: each sum is kept on one replica, and is zero on the others.
  absl::Status Reopen();

  // After the optimizer's step. Under ZeRO, it gives every replica the others' new values.
  absl::Status EndStep();
  // Under ZeRO, gives every replica the others' remainders of fp32 masters, which no pass reads.
  absl::Status ShareRemainders();

 private:
  absl::Status Start(size_t index);
  absl::Status ShareShards(at::Tensor Bucket::* tensor);
  absl::Status Wait();

  Group& group_;
  const std::vector<Bucket>& buckets_;
  const BucketOptions options_;
  std::vector<bool> started_;
  std::vector<Work> unfinished_;
  // Whether the sums of the other replicas' shards have been fetched.
  bool whole_ = false;
  bool remainders_shared_ = true;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_DATA_PARALLEL_H_
