// The CPU implementation of the Kernels interface.

#ifndef SLUICE_NN_KERNELS_CPU_CPU_KERNELS_H_
#define SLUICE_NN_KERNELS_CPU_CPU_KERNELS_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "sluice/nn/kernels/kernels.h"

namespace sluice::kernels {

class CpuKernels final : public Kernels {
 public:
  // Calls `body` on ranges that cover [0, count), perhaps on several threads. Each starts at a multiple of `grain`.
  using ParallelFor = void (*)(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t start, int64_t end)> body);

  explicit CpuKernels(ParallelFor parallel_for) : parallel_for_(parallel_for) {}

  void Run(const NormForward& args, const Queue& queue) const override;
  void Run(const NormBackward& args, const Queue& queue) const override;
  void Run(const Rope& args, const Queue& queue) const override;
  void Run(const Activation& args, const Queue& queue) const override;
  void Run(const CrossEntropy& args, const Queue& queue) const override;
  void Run(const PagedAttention& args, const Queue& queue) const override;
  void Run(const Route& args, const Queue& queue) const override;
  void Run(const RouteBackward& args, const Queue& queue) const override;
  void Run(const SortByExpert& args, const Queue& queue) const override;
  void Run(const SumRows& args, const Queue& queue) const override;
  void Run(const EmbeddingBackward& args, const Queue& queue) const override;
  void Run(const ColumnSums& args, const Queue& queue) const override;
  void Run(const Dequantize& args, const Queue& queue) const override;
  void Run(const SumOfSquares& args, const Queue& queue) const override;
  void Run(const Update& args, const Queue& queue) const override;

 private:
  const ParallelFor parallel_for_;
};

// The grain size for a parallel loop over rows of `width` elements: the fewest rows that are worth a thread.
inline int64_t RowGrain(int64_t width) { return 1 + 16384 / (width + 1); }

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_CPU_CPU_KERNELS_H_
