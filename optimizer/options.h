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

struct ParameterGroup {
  // Of global names, with the shell's wildcards, as "head.*".
  std::vector<std::string> patterns;
  // A factor on the learning rate.
  double lr_scale = 1;
  // On all of the group's parameters, whatever their dimensions. Unset: as for the others.
  std::optional<double> weight_decay;
};

// The trainable parameters that a stage steps, in the model's order. A tied one belongs to the first stage that uses
// it.
struct StageParameters {
  int stage = 0;
  std::vector<std::string> names;
  // Under tensor parallelism, this rank's parts.
  std::vector<at::Tensor> tensors;
};

struct OptimizerOptions {
  enum class Kind : uint8_t { kAdamW, kSgd };
  enum class Decay : uint8_t { kConstant, kLinear, kCosine };

  absl::Status Check() const;

  // The rate of step `step`, counted from 0. Warm-up rises in equal parts to reach `lr` on its last step. Decay then
  // falls from `lr` towards `min_lr`, which it would reach on the step after the last.
  double LearningRate(int64_t step) const;

  // How many numbers it keeps for each weight.
  int StateTensors() const { return kind == Kind::kAdamW ? 2 : momentum != 0 ? 1 : 0; }

  Kind kind = Kind::kAdamW;
  double lr = 3e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  // On parameters of two or more dimensions. AdamW decays the weight itself; SGD adds the decay to the gradient.
  double weight_decay = 0;
  // SGD's.
  double momentum = 0;
  // The limit on the norm of the whole model's gradient. 0: none.
  double clip_norm = 1;

  int64_t warmup_steps = 0;
  Decay decay = Decay::kConstant;
  // These two are for decay.
  int64_t total_steps = 0;
  double min_lr = 0;
  // ZeRO-1: each replica keeps the state of, and steps, only its share of the parameters.
  bool shard = false;

  // A parameter belongs to the first that matches it, if any.
  std::vector<ParameterGroup> groups;

  // Makes any torch::optim optimizer, in place of the tuned ones. It is called for each of this rank's stages that has
  // something to step. Of the settings above only clip_norm applies.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const StageParameters&)> torch;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIONS_H_
