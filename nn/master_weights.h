// Converts between fp32 master weights and the two 16-bit halves in which they are stored. nn/kernels/master.h
// describes the format.

#ifndef SLUICE_NN_MASTER_WEIGHTS_H_
#define SLUICE_NN_MASTER_WEIGHTS_H_

#include "ATen/core/Tensor.h"

namespace sluice {

// A weight as it is stored: a plain tensor, or a bf16 one with its int16 remainder. Both are contiguous.
struct StoredWeight {
  // Copies the exact weight to a contiguous tensor of its size, on any device.
  void CopyTo(const at::Tensor& destination) const;
  // Sets the weight from a tensor of its shape, of any dtype and on any device.
  void Set(const at::Tensor& source) const;
  // Returns a flat view of the elements from `start` to just before `end`, in memory order.
  StoredWeight Slice(int64_t start, int64_t end) const;

  at::Tensor value;
  // The lower 16 bits of the fp32 master weight. Undefined if `value` is the whole weight. Under optimizer
  // offload it is on the host.
  at::Tensor remainder;
};

}  // namespace sluice

#endif  // SLUICE_NN_MASTER_WEIGHTS_H_
