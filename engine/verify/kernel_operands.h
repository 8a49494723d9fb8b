#ifndef SLUICE_ENGINE_VERIFY_KERNEL_OPERANDS_H_
#define SLUICE_ENGINE_VERIFY_KERNEL_OPERANDS_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "sluice/nn/layer.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {

struct CaseSizes {
  int64_t batch;
  int64_t length;
  int64_t hidden_size;
  int64_t intermediate_size;
  int64_t kv_heads;
  // Query heads for each of those.
  int64_t group_size;
  // Even.
  int64_t head_dim;
  int64_t vocabulary_size;
};

struct CaseSetup {
  CaseSizes sizes;
  at::Device device;
  // The random operands are rounded to this, so that all set-ups of one precision start from the same numbers.
  at::ScalarType precision;
  // What they are held and computed in: the precision, or a wider dtype for a reference.
  at::ScalarType dtype;
  // Whether to use the plain LibTorch reference, and not the device's kernels.
  bool reference = false;
};

// Runs a case forward and backward, and returns its outputs and all its gradients. It may be called again, for timing.
using CaseRun = std::function<Tensors()>;

// The random inputs and parameters of one kernel case, and the context that it runs in.
class Operands {
 public:
  explicit Operands(const CaseSetup& setup);

  at::Device device() const { return setup_.device; }
  at::ScalarType precision() const { return setup_.precision; }
  // Of activations, and of what stays in fp32 under mixed precision.
  at::ScalarType dtype() const { return setup_.dtype; }
  at::ScalarType wide_dtype() const { return c10::promoteTypes(setup_.dtype, at::kFloat); }
  LayerContext& context() { return context_; }

  // Normally distributed, on the device.
  at::Tensor Noise(at::IntArrayRef shape, at::ScalarType dtype, double deviation = 1);
  // Int64 numbers below `limit`, on the CPU.
  at::Tensor Integers(at::IntArrayRef shape, int64_t limit);
  // Like Noise(), for a tensor whose gradient is a result.
  at::Tensor Input(at::IntArrayRef shape, at::ScalarType dtype, double deviation = 1);
  // Trained parameters with those numbers of rows, stacked. Their gradients are results, and do not start from zero.
  std::vector<const Parameter*> Weights(at::IntArrayRef rows, at::IntArrayRef row_shape, at::ScalarType dtype);

  // Makes a run of `forward` and its backward pass, with those gradients for its outputs or else random ones.
  CaseRun Differentiate(std::function<Tensors()> forward, Tensors gradients = {});

 private:
  const CaseSetup setup_;
  const at::Generator generator_;
  WeightGradientQueue queue_;
  LayerContext context_;
  Tensors inputs_;
  std::deque<Parameter> parameters_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_KERNEL_OPERANDS_H_
