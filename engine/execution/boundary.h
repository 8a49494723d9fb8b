// The identity between two layers that makes results independent of where the pipeline's stages begin and end.

#ifndef SLUICE_ENGINE_EXECUTION_BOUNDARY_H_
#define SLUICE_ENGINE_EXECUTION_BOUNDARY_H_

#include <functional>

#include "sluice/comm/value.h"

namespace sluice {

// Passes each tensor through an identity node that lays out its value, and its gradient, as a transfer between ranks
// would: contiguous, aligned, and sharing no memory with the value's other tensors. Kernels pick their summation order
// by memory layout, and autograd adds gradients in the order of its nodes. So results would depend on the split into
// stages unless every layer boundary, within a stage or between two, had this node.
//
// `on_gradient` is called as each gradient passes back through. Autograd runs later nodes first, so by then it has
// finished with everything that was computed after this call.
Value CrossBoundary(const Value& value, const std::function<void()>& on_gradient);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_BOUNDARY_H_
