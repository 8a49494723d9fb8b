// The Python methods of a Driver. python/sluice/_native.pyi describes them.

#ifndef SLUICE_PYTHON_NATIVE_DRIVER_METHODS_H_
#define SLUICE_PYTHON_NATIVE_DRIVER_METHODS_H_

#include "sluice/python/native/calls.h"

namespace sluice::python {

void BindDriver(py::module_& module);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_DRIVER_METHODS_H_
