// The kernels of one kind of device. cpu/ and cuda/ implement them, and nn/ops wraps them for tensors and autograd.
//
// A kernel's result depends only on its arguments' sizes and values: reductions have a fixed order, whatever the
// addresses and the number of threads. No size may be zero.

#ifndef SLUICE_NN_KERNELS_KERNELS_H_
#define SLUICE_NN_KERNELS_KERNELS_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "sluice/nn/kernels/args.h"

namespace sluice::kernels {

// The stream and scratch allocator for a GPU kernel. CPU kernels ignore the queue, and are done when they return.
struct Queue {
  void* stream;
  // Returns device memory for `count` floats, for use by work that is put on `stream` before Run() returns.
  absl::FunctionRef<float*(int64_t count)> scratch;
};

// A kernel that cannot be launched throws std::runtime_error.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void Run(const NormForward& args, const Queue& queue) const = 0;
  virtual void Run(const NormBackward& args, const Queue& queue) const = 0;
  virtual void Run(const Rope& args, const Queue& queue) const = 0;
  virtual void Run(const Activation& args, const Queue& queue) const = 0;
  virtual void Run(const CrossEntropy& args, const Queue& queue) const = 0;
  virtual void Run(const PagedAttention& args, const Queue& queue) const = 0;
  virtual void Run(const Route& args, const Queue& queue) const = 0;
  virtual void Run(const RouteBackward& args, const Queue& queue) const = 0;
  virtual void Run(const SortByExpert& args, const Queue& queue) const = 0;
  virtual void Run(const SumRows& args, const Queue& queue) const = 0;
  virtual void Run(const EmbeddingBackward& args, const Queue& queue) const = 0;
  virtual void Run(const ColumnSums& args, const Queue& queue) const = 0;
  virtual void Run(const Dequantize& args, const Queue& queue) const = 0;
  virtual void Run(const SumOfSquares& args, const Queue& queue) const = 0;
  virtual void Run(const Update& args, const Queue& queue) const = 0;
};

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_KERNELS_H_
