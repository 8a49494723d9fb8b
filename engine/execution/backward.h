// Runs autograd's graph backward.

#ifndef SLUICE_ENGINE_EXECUTION_BACKWARD_H_
#define SLUICE_ENGINE_EXECUTION_BACKWARD_H_

#include <vector>

#include "ATen/core/Tensor.h"

namespace sluice {

// Has the effect of torch::autograd::backward(), to the bit, but always on the calling thread, so that one thread
// issues all of a rank's work. It throws what a node throws.
void RunBackward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_BACKWARD_H_
