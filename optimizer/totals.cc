#include "sluice/optimizer/totals.h"

#include <vector>

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/linalg_vector_norm.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives.h"
#include "sluice/nn/parameter.h"

namespace sluice {
namespace {

// Short enough to sum accurately in single precision. Changing it changes the bits of every clipped run.
constexpr int64_t kBlock = 32768;

// Each rank's tensor holds its loss sum, its weight, and its block norms.
StepTotals Sum(const ParameterTable& table, const std::vector<Value>& by_rank) {
  StepTotals totals;
  std::vector<const double*> next;
  for (const Value& numbers : by_rank) {
    const double* first = numbers.toTensor().const_data_ptr<double>();
    totals.loss_sum += first[0];
    totals.weight += first[1];
    next.push_back(first + 2);
  }
  for (const ParameterInfo& info : table.entries()) {
    for (int64_t start = 0; info.trainable && start < info.numel(); start += kBlock) {
      const double norm = *next[info.owner()]++;
      totals.squared_norm += norm * norm;
    }
  }
  return totals;
}

}  // namespace

at::Tensor BlockNorms(const ParameterTable& table, int rank, at::Device device) {
  std::vector<at::Tensor> norms = {at::empty({0}, at::device(device).dtype(at::kFloat))};
  for (const ParameterInfo& info : table.entries()) {
    if (!info.trainable || info.owner() != rank) continue;
    const at::Tensor flat = info.FirstLocal()->gradient.flatten();
    const at::ScalarType precision = c10::promoteTypes(info.dtype, at::kFloat);
    const int64_t whole = info.numel() / kBlock * kBlock;
    for (const at::Tensor& blocks :
         {flat.slice(0, 0, whole).view({whole / kBlock, kBlock}), flat.slice(0, whole).unsqueeze(0)}) {
      if (blocks.numel() > 0) norms.push_back(at::linalg_vector_norm(blocks, 2, 1, /*keepdim=*/false, precision));
    }
  }
  return at::cat(norms).to(at::kDouble);
}

absl::StatusOr<StepTotals> ReduceTotals(Communicator& communicator, const ParameterTable& table,
                                        const at::Tensor& block_norms, const at::Tensor& loss) {
  const at::Tensor numbers = at::cat({loss, block_norms});
  SLUICE_RETURN_IF_ERROR(communicator.Synchronize());
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> by_rank,
                          GatherValues(communicator, "share of the step's totals", numbers.cpu()));
  const StepTotals own = communicator.rank() == 0 ? Sum(table, by_rank) : StepTotals();
  SLUICE_ASSIGN_OR_RETURN(const Value shared, BroadcastValue(communicator, "the step's totals",
                                                             std::vector{own.loss_sum, own.weight, own.squared_norm}));
  const std::vector<double> totals = shared.toDoubleVector();
  return StepTotals{totals[0], totals[1], totals[2]};
}

}  // namespace sluice
