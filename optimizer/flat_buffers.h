// The memory of a rank's parameters and gradients.
#ifndef SLUICE_OPTIMIZER_FLAT_BUFFERS_H_
#define SLUICE_OPTIMIZER_FLAT_BUFFERS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// The trainable parameters of one dtype and one decay setting, end to end. Each starts on a 64-byte boundary and is
// padded to one with zeros, so a kernel that runs over the whole buffer treats every element alike on every layout.
// (Its vector body and its scalar tail round differently.)
struct FlatBuffer {
  at::Tensor values;
  // Of each parameter's first local use.
  at::Tensor gradients;
  // Whether its parameters have two or more dimensions.
  bool decays = false;
};

// Allocates this rank's parameters, as zeros, and sets the tensors of all their uses.
std::vector<FlatBuffer> AllocateParameters(const ParameterTable& table, at::Device device);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_FLAT_BUFFERS_H_
