#include "sluice/optimizer/external_optimizer.h"

#include <algorithm>

#include "sluice/base/status.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/nn/parameter.h"

namespace sluice {
namespace {

// Small, since a broadcast's buffer comes on top of the planned memory.
constexpr int64_t kBroadcastBytes = 16 << 20;

// The parameter's exact value. It is a copy if the parameter is stored in two halves.
at::Tensor Master(const Parameter& use) {
  if (!use.remainder.defined()) return use.value.detach();
  at::Tensor master = use.gradient.new_empty(use.gradient.sizes());
  StoredWeight{use.value, use.remainder}.CopyTo(master);
  return master;
}

// What a leaf holds between steps. In place of a copy, that is a tensor that takes no memory.
at::Tensor AtRest(const Parameter& use) {
  return use.remainder.defined() ? use.gradient.new_zeros({}).expand(use.gradient.sizes()) : use.value.detach();
}

}  // namespace

ExternalStepper::ExternalStepper(const std::vector<Bucket>& buckets, ExternalOptimizer& optimizer, Group& replicas,
                                 bool shard)
    : optimizer_(optimizer), replicas_(replicas), shard_(shard), by_replica_(shard ? replicas.size() : 0) {
  std::vector<const ParameterInfo*> all;
  for (const Bucket& bucket : buckets) {
    for (const Bucket::Member& member : bucket.members) {
      if (member.use == member.info->uses[0].local) all.push_back(member.info);
    }
  }
  // Addresses in the table give the model's order. The largest parameter goes first, to the replica with the least.
  std::ranges::sort(all);
  std::ranges::stable_sort(all, std::greater(), &ParameterInfo::numel);
  std::vector<int64_t> loads(replicas.size());
  for (const ParameterInfo* info : all) {
    const auto replica = shard ? std::ranges::min_element(loads) - loads.begin() : replicas.rank();
    loads[replica] += info->numel();
    if (replica == replicas.rank()) own_.push_back(info);
    for (const at::Tensor& half : {info->FirstLocal()->value, info->FirstLocal()->remainder}) {
      if (shard && half.defined()) by_replica_[replica].push_back(half);
    }
  }
  std::ranges::sort(own_);
  std::vector<std::string> names;
  for (const ParameterInfo* info : own_) {
    names.push_back(info->name);
    leaves_.push_back(Master(*info->FirstLocal()).variable_data().requires_grad_());
  }
  optimizer.Start(names, leaves_);
  for (size_t i = 0; i < own_.size(); ++i) leaves_[i].set_data(AtRest(*own_[i]->FirstLocal()));
}

void ExternalStepper::Step() {
  for (size_t i = 0; i < own_.size(); ++i) {
    const Parameter& use = *own_[i]->FirstLocal();
    leaves_[i].set_data(Master(use));
    leaves_[i].mutable_grad() = use.gradient.variable_data();
  }
  optimizer_.Step();
  for (size_t i = 0; i < own_.size(); ++i) {
    const Parameter& use = *own_[i]->FirstLocal();
    leaves_[i].mutable_grad().reset();
    // Besides a master, the leaf is in other memory if the optimizer has assigned to its `data`.
    if (leaves_[i].const_data_ptr() == use.value.const_data_ptr()) continue;
    StoredWeight{use.value, use.remainder}.Set(leaves_[i].detach());
    leaves_[i].set_data(AtRest(use));
  }
}

absl::Status ExternalStepper::ShareWeights() const {
  for (int root = 0; replicas_.size() > 1 && root < std::ssize(by_replica_); ++root) {
    if (!by_replica_[root].empty())
      SLUICE_RETURN_IF_ERROR(BroadcastCoalesced(replicas_, by_replica_[root], root, kBroadcastBytes));
  }
  return absl::OkStatus();
}

}  // namespace sluice
