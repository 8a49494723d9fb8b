#include "sluice/optimizer/buckets.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "ATen/ops/empty.h"
#include "ATen/ops/zeros.h"
#include "sluice/base/host.h"
#include "sluice/nn/parameter.h"

namespace sluice {
namespace {

// A GPU sums a row in another order if there are only a few.
constexpr int64_t kFewestBlocks = 16;

int64_t RoundUp(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// A tensor over part of `flat` that is no view to autograd, and so has a version counter of its own.
at::Tensor Part(const at::Tensor& flat, const Bucket::Member& member) {
  return flat.narrow(0, member.range.start, member.info->local_numel()).view(member.info->local_shape).variable_data();
}

void SetValue(const ParameterInfo& info, const at::Tensor& value) {
  for (const ParameterInfo::Use& use : info.uses) {
    if (use.local != nullptr) use.local->Bind(value);
  }
}

// Without their tensors. It fills them from the last layer, so that those which are complete first are full.
std::vector<Bucket> PlanBuckets(const ParameterTable& table, const BucketOptions& options) {
  std::vector<Bucket> buckets;
  // By stage, dtype and decay, the index of the one that still has room.
  std::map<std::tuple<int, at::ScalarType, bool>, size_t> open;
  for (const ParameterInfo& info : std::views::reverse(table.entries())) {
    for (const ParameterInfo::Use& use : info.uses) {
      if (use.local == nullptr || !info.trainable) continue;
      const bool tied = info.uses.size() > 1;
      const std::tuple key(options.stages[use.layer], info.dtype, info.shape.size() >= 2);
      const size_t index = tied ? buckets.size() : open.try_emplace(key, buckets.size()).first->second;
      if (index == buckets.size()) buckets.push_back({.stage = options.stages[use.layer]});
      Bucket& bucket = buckets[index];
      const int64_t start = bucket.members.empty() ? 0 : bucket.members.back().range.end;
      const int64_t end = start + RoundUp(info.local_numel(), kBlock);
      bucket.members.push_back({&info, use.local, {start, end}});
      bucket.first_layer = use.layer;
      if (!tied && options.replicas > 1 && end * c10::elementSize(info.dtype) >= options.bytes) open.erase(key);
    }
  }
  std::ranges::stable_sort(buckets, std::greater(), &Bucket::first_layer);
  return buckets;
}

}  // namespace

at::Tensor FlatZeros(int64_t size, const at::TensorOptions& options) {
  const at::Tensor flat = at::empty({size}, options);
  if (flat.is_cpu()) AskForHugePages(flat.mutable_data_ptr(), flat.nbytes());
  return flat.zero_();
}

std::vector<Bucket> AllocateParameters(const ParameterTable& table, at::Device device, const BucketOptions& options) {
  for (const ParameterInfo& info : table.entries()) {
    if (!info.trainable && info.FirstLocal() != nullptr)
      SetValue(info, at::zeros(info.local_shape, at::device(device).dtype(info.dtype)));
  }
  std::vector<Bucket> buckets = PlanBuckets(table, options);
  for (Bucket& bucket : buckets) {
    const Bucket::Member& last = bucket.members.back();
    const int64_t size = RoundUp(last.range.end, options.replicas * kFewestBlocks * kBlock);
    bucket.shard = EvenPart(size, options.replicas, options.replica);
    bucket.stepped = options.zero ? bucket.shard : Range{0, size};
    bucket.gradients = FlatZeros(size, at::device(device).dtype(last.info->dtype));
    if (last.use != last.info->FirstLocal()) continue;
    bucket.values = FlatZeros(size, bucket.gradients.options());
    for (const Bucket::Member& member : bucket.members) SetValue(*member.info, Part(bucket.values, member));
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
