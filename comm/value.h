// What passes between layers.
#ifndef SLUICE_COMM_VALUE_H_
#define SLUICE_COMM_VALUE_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/core/ivalue.h"
#include "absl/functional/function_ref.h"

namespace sluice {

// A tensor, bool, integer, double, string or None, or a list, tuple or dict of values.
using Value = c10::IValue;

// The defined tensors of a value, depth first.
std::vector<at::Tensor> TensorsOf(const Value& value);

// A copy of the value's structure with each of those tensors replaced, in that order.
Value MapTensors(const Value& value, absl::FunctionRef<at::Tensor(const at::Tensor&)> replace);

}  // namespace sluice

#endif  // SLUICE_COMM_VALUE_H_
