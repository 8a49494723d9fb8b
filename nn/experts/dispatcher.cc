#include "sluice/nn/experts/dispatcher.h"

#include <numeric>

#include "ATen/ops/empty.h"
#include "c10/util/accumulate.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/experts/sum_rows.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

// Unlike cpu(), this wait for the device ends when the job fails.
at::Tensor Download(const LayerContext& context, const at::Tensor& tensor) {
  if (tensor.is_cpu() || context.communicator == nullptr) return tensor.cpu();
  at::Tensor copy = at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(true));
  copy.copy_(tensor, /*non_blocking=*/true);
  const Session::Interruption waiting(context.communicator->session(), "the numbers of the experts' tokens");
  ThrowIfError(context.communicator->Synchronize());
  return copy;
}

at::Tensor ExchangeRows(Group& group, const at::Tensor& rows, at::IntArrayRef sent, at::IntArrayRef received) {
  at::Tensor result = rows.new_empty({c10::sum_integers(received), rows.size(1)});
  ThrowIfError(group.Run(AllToAll(rows.contiguous().split_with_sizes(sent), result.split_with_sizes(received))));
  return result;
}

at::Tensor Exchange(Group& group, const at::Tensor& rows, const std::vector<int64_t>& sent,
                    const std::vector<int64_t>& received) {
  const auto backward = [&group, sent, received](const at::Tensor& gradient, const at::Tensor&) {
    return ExchangeRows(group, gradient, received, sent);  // NOLINT(readability-suspicious-call-argument)
  };
  return WithGradientRule(rows, [&] { return ExchangeRows(group, rows, sent, received); }, {.backward = backward});
}

}  // namespace

TokenDispatcher::TokenDispatcher(const LayerContext& context, const at::Tensor& counts) : group_(context.expert_group) {
  const int ranks = group_ == nullptr ? 1 : group_->size();
  const int own = group_ == nullptr ? 0 : group_->rank();
  const int64_t experts = counts.numel();
  const at::Tensor all = group_ == nullptr ? counts : counts.new_empty({ranks * experts});
  if (group_ != nullptr) ThrowIfError(group_->Run(AllGather(counts, {all})));
  const at::Tensor on_host = Download(context, all);
  const auto rows_of = [&](int rank, Range some) {
    const int32_t* const first = on_host.const_data_ptr<int32_t>() + rank * experts;
    return std::reduce(first + some.start, first + some.end, int64_t{0});
  };
  own_rows_ = rows_of(own, {0, experts});
  experts_ = EvenPart(experts, ranks, own);
  for (int64_t expert = experts_.start; expert < experts_.end; ++expert) {
    int64_t& count = counts_.emplace_back();
    for (int rank = 0; rank < ranks; ++rank) count += rows_of(rank, {expert, expert + 1});
  }
  if (group_ == nullptr) return;

  const at::Tensor orders = at::empty({2, c10::sum_integers(counts_), 1}, at::kInt);
  int32_t* const by_expert = Address<int32_t>(orders);
  int32_t* const by_rank = by_expert + orders.size(1);
  std::vector<int32_t> next(counts_.size());
  std::exclusive_scan(counts_.begin(), counts_.end(), next.begin(), 0);
  for (int rank = 0, arrival = 0; rank < ranks; ++rank) {
    sent_.push_back(rows_of(own, EvenPart(experts, ranks, rank)));
    received_.push_back(rows_of(rank, experts_));
    for (int64_t expert = experts_.start; expert < experts_.end; ++expert) {
      for (int64_t left = rows_of(rank, {expert, expert + 1}); left > 0; --left, ++arrival) {
        by_rank[arrival] = next[expert - experts_.start]++;
        by_expert[by_rank[arrival]] = arrival;
      }
    }
  }
  const at::Tensor on_device = Upload(orders, counts.device());
  by_expert_ = on_device[0];
  by_rank_ = on_device[1];
}

at::Tensor TokenDispatcher::Dispatch(const at::Tensor& rows) const {
  return group_ == nullptr ? rows : SumRows(Exchange(*group_, rows, sent_, received_), by_expert_, by_rank_);
}

at::Tensor TokenDispatcher::Return(const at::Tensor& rows) const {
  return group_ == nullptr ? rows : Exchange(*group_, SumRows(rows, by_rank_, by_expert_), received_, sent_);
}

}  // namespace sluice
