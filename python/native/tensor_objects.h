// The only two functions that Sluice takes from libtorch_python. They have a file to themselves, since that library's
// headers are slow to compile and bring pybind11 conversions of their own.

#ifndef SLUICE_PYTHON_NATIVE_TENSOR_OBJECTS_H_
#define SLUICE_PYTHON_NATIVE_TENSOR_OBJECTS_H_

#include "ATen/core/Tensor.h"
#include "Python.h"

namespace sluice::python {

// Returns an undefined tensor if `object` is no torch.Tensor.
at::Tensor UnwrapTensor(PyObject* object);
// Returns a new reference, which is to None for an undefined tensor.
PyObject* WrapTensor(const at::Tensor& tensor);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_TENSOR_OBJECTS_H_
