#ifndef SLUICE_NN_BOUNDARY_H_
#define SLUICE_NN_BOUNDARY_H_

#include "sluice/comm/value.h"

namespace sluice {

// Passes each tensor through an identity node that lays out its value, and its gradient, as a transfer would:
// contiguous and aligned. Kernels pick their summation order by layout, and autograd adds gradients in the order of its
// nodes, so results depend on where the model is cut unless every layer boundary, cut or not, has this node.
Value CrossBoundary(const Value& value);

}  // namespace sluice

#endif  // SLUICE_NN_BOUNDARY_H_
