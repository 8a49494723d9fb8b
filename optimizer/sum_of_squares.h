// The squared gradient norm, bit-identical however the gradients are spread over tensors and ranks. It stays on the
// device. nn/kernels/square_bins.h describes the bins, which are added as integers.

#ifndef SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
#define SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_

#include "ATen/core/Tensor.h"

namespace sluice {

// Adds the squared norm of each block of `values` to the int64 `bins`. `values` is flat, and its size is a multiple of
// kBlock.
void AddSquares(const at::Tensor& values, const at::Tensor& bins);

// Returns a CPU tensor of doubles with the value that an amount of 1 stands for in each bin.
at::Tensor BinUnits();

// Returns the sum of squares in `bins`, as a double. `units` is BinUnits() on the bins' device. The sum is infinite if
// any value was not finite.
at::Tensor TotalOfSquares(const at::Tensor& bins, const at::Tensor& units);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
