// Reads and restores the state of torch::optim optimizers for checkpoints, a parameter at a time.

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
  // The names of the parameter's state tensors after a step. Fails for an optimizer other than Adagrad, Adam, AdamW,
  // RMSprop and SGD. Tensors() and Reset() are valid only if Slots() succeeds.
  absl::StatusOr<std::vector<std::string>> Slots() const;
  // The parameter's state tensors that exist now, by name.
  std::map<std::string, at::Tensor> Tensors() const;
  // Replaces the parameter's state by fresh tensors for the caller to fill, with a step count of `updates`. With 0, the
  // state is that of a new optimizer.
  void Reset(int64_t updates) const;

  torch::optim::Optimizer& optimizer;
  torch::optim::OptimizerParamGroup& group;
  at::Tensor parameter;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TORCH_STATE_H_
