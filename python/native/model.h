// Presents a Python model to the engine as divisible stages. python/sluice/replay/program.py is the other side.

#ifndef SLUICE_PYTHON_NATIVE_MODEL_H_
#define SLUICE_PYTHON_NATIVE_MODEL_H_

#include "sluice/nn/layer.h"
#include "sluice/python/native/calls.h"

namespace sluice::python {

// Converts a `Declaration`. Its initializer asks `source.initial_value`.
ParameterSpec SpecOf(py::handle declaration, const Object& source);

// Converts a `Program`. The model's last layer returns the loss's sum and weight, and then anything else.
Model ModelOf(const py::object& program);

void BindLayerContext(py::module_& module);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_MODEL_H_
