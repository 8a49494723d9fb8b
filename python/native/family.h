// Lets the config route train any model of `transformers`. python/sluice/hf/family.py is the other side.

#ifndef SLUICE_PYTHON_NATIVE_FAMILY_H_
#define SLUICE_PYTHON_NATIVE_FAMILY_H_

#include "sluice/python/native/calls.h"

namespace sluice::python {

// Sets ForeignFamily(). `open` makes a `CausalModel`.
void RegisterFamily(const py::object& open);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_FAMILY_H_
