// Expert parallelism: sends rows to the ranks that hold their experts, and back, by all-to-all.

#ifndef SLUICE_NN_EXPERTS_DISPATCHER_H_
#define SLUICE_NN_EXPERTS_DISPATCHER_H_

#include <cstdint>
#include <vector>

#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/nn/layer.h"

namespace sluice {

// Serves one layer and one microbatch. All calls are collective over LayerContext::expert_group, and so are their
// backward passes. Without that group, the rows stay where they are.
class TokenDispatcher {
 public:
  // `counts` is Routing::counts. This is the layer's only wait for the device.
  TokenDispatcher(const LayerContext& context, const at::Tensor& counts);

  // The number of rows that this rank's tokens make.
  int64_t own_rows() const { return own_rows_; }
  // The experts that this rank holds, and the number of rows that Dispatch() returns for each.
  Range experts() const { return experts_; }
  const std::vector<int64_t>& counts() const { return counts_; }

  // Takes this rank's rows, sorted by expert. Returns all ranks' rows for this rank's experts, by expert and then by
  // rank.
  at::Tensor Dispatch(const at::Tensor& rows) const;
  // The reverse of Dispatch().
  at::Tensor Return(const at::Tensor& rows) const;

 private:
  Group* const group_;
  int64_t own_rows_ = 0;
  Range experts_;
  std::vector<int64_t> counts_;
  // The rows that Dispatch() sends to each rank, and receives from each.
  std::vector<int64_t> sent_;
  std::vector<int64_t> received_;
  // The permutation from the order of arrival to the order by expert, and its inverse, for SumRows().
  at::Tensor by_expert_;
  at::Tensor by_rank_;
};

}  // namespace sluice

#endif  // SLUICE_NN_EXPERTS_DISPATCHER_H_
