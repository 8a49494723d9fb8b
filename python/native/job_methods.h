// The Python methods of a Job. python/sluice/_native.pyi describes them.

#ifndef SLUICE_PYTHON_NATIVE_JOB_METHODS_H_
#define SLUICE_PYTHON_NATIVE_JOB_METHODS_H_

#include "sluice/python/native/calls.h"

namespace sluice::python {

void BindJob(py::module_& module);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_JOB_METHODS_H_
