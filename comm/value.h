// Value, the type of what passes between layers, and helpers that walk its tensors.
#ifndef SLUICE_COMM_VALUE_H_
#define SLUICE_COMM_VALUE_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/core/ivalue.h"
#include "absl/functional/function_ref.h"

namespace sluice {

// A tensor, bool, integer, double, string or None, or a list, tuple or dict of values.
using Value = c10::IValue;

// Returns the defined tensors of a value, in depth-first order.
std::vector<at::Tensor> TensorsOf(const Value& value);

// Returns a copy of the value's structure with `replace` applied to each defined tensor, in the order of TensorsOf().
Value MapTensors(const Value& value, absl::FunctionRef<at::Tensor(const at::Tensor&)> replace);

}  // namespace sluice

#endif  // SLUICE_COMM_VALUE_H_
