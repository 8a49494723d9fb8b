// The squared norm of gradients, with the same bits however they are spread over tensors and ranks. It stays on the
// device. nn/kernels/square_bins.h describes the bins, which are added as integers.

#ifndef SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
#define SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_

#include "ATen/core/Tensor.h"

namespace sluice {

// Adds the squared norm of each block of a flat tensor to the int64 `bins`. Its size is a multiple of kBlock.
void AddSquares(const at::Tensor& values, const at::Tensor& bins);

// On the CPU, what an amount of 1 in each bin stands for, as doubles.
at::Tensor BinUnits();

// The sum, as a double, given BinUnits() on the bins' device. It is infinite if any value was not finite.
at::Tensor TotalOfSquares(const at::Tensor& bins, const at::Tensor& units);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
