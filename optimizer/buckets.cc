#include "sluice/optimizer/buckets.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string>
#include <tuple>

#include "ATen/ops/empty.h"
#include "ATen/ops/zeros.h"
#include "sluice/base/host.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/parameter.h"

namespace sluice {
namespace {

int64_t RoundUp(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// The member's slice of `flat`, in the parameter's shape. Autograd does not see it as a view, so it has a version
// counter of its own.
at::Tensor Part(const at::Tensor& flat, const Bucket::Member& member) {
  return flat.narrow(0, member.range.start, member.info->local_numel()).view(member.info->local_shape).variable_data();
}

// Points all local uses of the member's parameter at its part of the buffers.
void Bind(const Bucket::Member& member, const at::Tensor& values, const at::Tensor& remainders) {
  const at::Tensor value = Part(values, member);
  for (const ParameterInfo::Use& use : member.info->uses) {
    if (use.local == nullptr) continue;
    use.local->Bind(value);
    if (remainders.defined()) use.local->remainder = Part(remainders, member);
  }
}

// Groups this rank's uses of parameters, in the table's order, into runs that must be contiguous in memory: a stack
// (such as Q, K and V), or a single use. The members' ranges start from zero in each run.
std::vector<std::vector<Bucket::Member>> RunsOf(const ParameterTable& table) {
  std::vector<std::vector<Bucket::Member>> runs;
  // The index in `runs` for each layer and stack name.
  std::map<std::pair<int, std::string>, size_t> stacks;
  for (const ParameterInfo& info : table.entries()) {
    // Iterate in reverse, since buckets are filled from the last run and a tied parameter's first use must come first.
    for (const ParameterInfo::Use& use : std::views::reverse(info.uses)) {
      if (use.local == nullptr) continue;
      const size_t index =
          info.stack.empty() ? runs.size() : stacks.try_emplace({use.layer, info.stack}, runs.size()).first->second;
      if (index == runs.size()) runs.emplace_back();
      const int64_t start = runs[index].empty() ? 0 : runs[index].back().range.end;
      runs[index].push_back({&info, use.local, {start, start + info.local_numel()}});
    }
  }
  return runs;
}

// Assigns the runs to buckets, without allocating tensors. Buckets are filled from the last layer, so that the ones
// that a backward pass completes first are full.
std::vector<Bucket> PlanBuckets(const std::vector<std::vector<Bucket::Member>>& runs, const BucketOptions& options) {
  std::vector<Bucket> buckets;
  // The index of the bucket that still has room, for each stage, dtype, stored dtype, default weight decay and group of
  // replicas.
  std::map<std::tuple<int, at::ScalarType, at::ScalarType, bool, bool>, size_t> open;
  for (const std::vector<Bucket::Member>& run : std::views::reverse(runs)) {
    const ParameterInfo& info = *run[0].info;
    if (!info.trainable) continue;
    const int layer = run[0].use->layer;
    const bool tied = info.uses.size() > 1;
    const std::tuple key(options.stages[layer], info.dtype, StoredDtype(info, options), info.shape.size() >= 2,
                         info.expert_rank.has_value());
    const size_t index = tied ? buckets.size() : open.try_emplace(key, buckets.size()).first->second;
    if (index == buckets.size())
      buckets.push_back({.stage = options.stages[layer], .of_experts = info.expert_rank.has_value()});
    Bucket& bucket = buckets[index];
    const int64_t start = bucket.members.empty() ? 0 : bucket.members.back().range.end;
    for (const Bucket::Member& member : run)
      bucket.members.push_back({member.info, member.use, {start + member.range.start, start + member.range.end}});
    const int64_t end = bucket.members.back().range.end = RoundUp(bucket.members.back().range.end, kBlock);
    bucket.first_layer = layer;
    if (!tied && options.replicas > 1 && end * c10::elementSize(info.dtype) >= options.bytes) open.erase(key);
  }
  std::ranges::stable_sort(buckets, std::greater(), &Bucket::first_layer);
  return buckets;
}

}  // namespace

at::ScalarType StoredDtype(const ParameterInfo& info, const BucketOptions& options) {
  if (!info.compact || info.buffer || info.dtype != at::kFloat) return info.dtype;
  if (!info.trainable) return options.precision;
  // fp16 has too small a range to be the upper half of an fp32 master weight.
  return options.precision == at::kBFloat16 && !options.fp32_weights ? at::kBFloat16 : at::kFloat;
}

at::Tensor FlatZeros(int64_t size, const at::TensorOptions& options) {
  const at::Tensor flat = at::empty({size}, options);
  if (flat.is_cpu()) AskForHugePages(flat.mutable_data_ptr(), flat.nbytes());
  return flat.zero_();
}

at::Tensor StateZeros(const Bucket& bucket, int64_t size, at::ScalarType dtype) {
  return bucket.offloaded ? PinnedZeros(size, dtype) : FlatZeros(size, bucket.gradients.options().dtype(dtype));
}

std::vector<Bucket> AllocateParameters(const ParameterTable& table, at::Device device, const BucketOptions& options) {
  const std::vector<std::vector<Bucket::Member>> runs = RunsOf(table);
  for (const std::vector<Bucket::Member>& run : runs) {
    const ParameterInfo& info = *run[0].info;
    if (info.trainable || run[0].use != info.FirstLocal()) continue;
    const at::Tensor values = at::zeros({run.back().range.end}, at::device(device).dtype(StoredDtype(info, options)));
    for (const Bucket::Member& member : run) Bind(member, values, {});
  }
  std::vector<Bucket> buckets = PlanBuckets(runs, options);
  for (Bucket& bucket : buckets) {
    const Bucket::Member& last = bucket.members.back();
    const int spread = bucket.of_experts ? options.expert : 1;
    const int64_t size = RoundUp(last.range.end, options.replicas / spread * kBlock);
    bucket.shard = EvenPart(size, options.replicas / spread, options.replica / spread);
    bucket.stepped = options.zero ? bucket.shard : Range{0, size};
    bucket.offloaded = options.offload;
    bucket.gradients = FlatZeros(size, at::device(device).dtype(last.info->dtype));
    if (last.use != last.info->FirstLocal()) continue;
    bucket.values = FlatZeros(size, bucket.gradients.options().dtype(StoredDtype(*last.info, options)));
    if (bucket.values.scalar_type() != last.info->dtype) bucket.remainders = StateZeros(bucket, size, at::kShort);
    for (const Bucket::Member& member : bucket.members) Bind(member, bucket.values, bucket.remainders);
  }
  for (const Bucket& bucket : buckets) {
    for (const Bucket::Member& member : bucket.members) member.use->gradient = Part(bucket.gradients, member);
  }
  AttachGradients(buckets);
  return buckets;
}

void AttachGradients(const std::vector<Bucket>& buckets) {
  for (const Bucket& bucket : buckets) {
    for (const Bucket::Member& member : bucket.members) member.use->value.mutable_grad() = member.use->gradient;
  }
}

}  // namespace sluice
