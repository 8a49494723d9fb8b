// The optimizer's settings: hyperparameters, the learning rate schedule, parameter groups and ZeRO.

#ifndef SLUICE_OPTIMIZER_OPTIONS_H_
#define SLUICE_OPTIMIZER_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace sluice {

class ExternalOptimizer;

struct ParameterGroup {
  // Patterns for the parameters' full names, with shell wildcards, such as "head.*".
  std::vector<std::string> patterns;
  // A factor on the learning rate.
  double lr_scale = 1;
  // Applies to all of the group's parameters, even 1-D ones. If unset, OptimizerOptions::weight_decay applies as usual.
  std::optional<double> weight_decay;
};

// The trainable parameters that a stage updates, in the model's order. A tied parameter belongs to the first stage that
// uses it.
struct StageParameters {
  int stage = 0;
  std::vector<std::string> names;
  // The parameters, or under tensor parallelism this rank's shards of them.
  std::vector<at::Tensor> tensors;
};

struct OptimizerOptions {
  enum class Kind : uint8_t { kAdamW, kSgd };
  enum class Decay : uint8_t { kConstant, kLinear, kCosine };

  absl::Status Check() const;

  // The learning rate of step `step`, counted from 0. Warm-up rises linearly to reach `lr` on its last step. Decay then
  // falls from `lr` towards `min_lr`, which it would reach on the step after the last.
  double LearningRate(int64_t step) const;

  // The number of optimizer state tensors for each parameter.
  int StateTensors() const { return kind == Kind::kAdamW ? 2 : momentum != 0 ? 1 : 0; }

  Kind kind = Kind::kAdamW;
  double lr = 3e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  // Applies to parameters of two or more dimensions. AdamW decays the weight itself; SGD adds the decay to the
  // gradient.
  double weight_decay = 0;
  // Only SGD uses `momentum`.
  double momentum = 0;
  // Gradient clipping: the limit on the whole model's gradient norm, or 0 for no clipping.
  double clip_norm = 1;

  int64_t warmup_steps = 0;
  Decay decay = Decay::kConstant;
  // `total_steps` and `min_lr` apply only to a decaying learning rate.
  int64_t total_steps = 0;
  double min_lr = 0;
  // ZeRO-1: each data-parallel replica keeps the optimizer state of, and updates, only its shard of the parameters.
  bool shard = false;

  // A parameter belongs to the first group that matches it, if any.
  std::vector<ParameterGroup> groups;

  // A factory for any torch::optim optimizer, which replaces the built-in AdamW and SGD. It is called for each of this
  // rank's stages that has parameters to update. Of the other settings, only `clip_norm` then applies.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const StageParameters&)> torch;
  // For the Python package: an optimizer outside the engine, in place of all of the above but `clip_norm` and `shard`.
  std::shared_ptr<ExternalOptimizer> external;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIONS_H_
