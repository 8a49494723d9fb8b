// Between fp32 master weights and the two 16-bit halves in which they are stored. nn/kernels/master.h has the format.

#ifndef SLUICE_NN_MASTER_WEIGHTS_H_
#define SLUICE_NN_MASTER_WEIGHTS_H_

#include "ATen/core/Tensor.h"

namespace sluice {

// A weight as it is stored: a plain tensor, or a bf16 one with its int16 remainder. Both are contiguous.
struct StoredWeight {
  // Copies the exact weight to a contiguous tensor of its size, on any device.
  void CopyTo(const at::Tensor& destination) const;
  // Sets it from a tensor of its shape, of any dtype and on any device.
  void Set(const at::Tensor& source) const;
  // Of the elements in memory order.
  StoredWeight Slice(int64_t start, int64_t end) const;

  at::Tensor value;
  // Undefined if `value` is all there is.
  at::Tensor remainder;
};

}  // namespace sluice

#endif  // SLUICE_NN_MASTER_WEIGHTS_H_
