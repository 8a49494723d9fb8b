// The state of LibTorch's own optimizers, a parameter at a time.

#ifndef SLUICE_OPTIMIZER_TORCH_STATE_H_
#define SLUICE_OPTIMIZER_TORCH_STATE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

namespace torch::optim {
class Optimizer;
class OptimizerParamGroup;
}  // namespace torch::optim

namespace sluice {

struct TorchState {
  // The names of the tensors that it has after a step. It fails for an optimizer that LibTorch does not define, and the
  // other calls rely on that.
  absl::StatusOr<std::vector<std::string>> Slots() const;
  // Those that it has now.
  std::map<std::string, at::Tensor> Tensors() const;
  // Gives it tensors to be filled, as after that many steps. After none, it is as new.
  void Reset(int64_t updates) const;

  torch::optim::Optimizer& optimizer;
  torch::optim::OptimizerParamGroup& group;
  at::Tensor parameter;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TORCH_STATE_H_
