// The sizes, settings and random operands of the kernel test cases in kernel_cases.h.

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
  // The number of query heads for each key-value head.
  int64_t group_size;
  // Must be even.
  int64_t head_dim;
  int64_t vocabulary_size;
};

struct CaseSetup {
  CaseSizes sizes;
  at::Device device;
  // The random operands are rounded to this, so that all set-ups of one precision start from the same numbers.
  at::ScalarType precision;
  // The dtype in which the operands are held and computed: `precision`, or a wider dtype for a reference.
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
  // dtype() is for activations, and wide_dtype() for what stays in fp32 under mixed precision.
  at::ScalarType dtype() const { return setup_.dtype; }
  at::ScalarType wide_dtype() const { return c10::promoteTypes(setup_.dtype, at::kFloat); }
  LayerContext& context() { return context_; }

  // Returns normally distributed numbers on the device.
  at::Tensor Noise(at::IntArrayRef shape, at::ScalarType dtype, double deviation = 1);
  // Returns random int64 numbers below `limit`, on the CPU.
  at::Tensor Integers(at::IntArrayRef shape, int64_t limit);
  // Like Noise(), for a tensor whose gradient is one of the case's results.
  at::Tensor Input(at::IntArrayRef shape, at::ScalarType dtype, double deviation = 1);
  // Returns trainable parameters that lie end to end, one for each count in `rows`. Their gradients are among the
  // case's results, and do not start from zero.
  std::vector<const Parameter*> Weights(at::IntArrayRef rows, at::IntArrayRef row_shape, at::ScalarType dtype);

  // Returns a function that runs `forward` and its backward pass. The outputs get `gradients`, or else random ones.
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
