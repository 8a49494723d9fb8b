// Converts tensors and Values to and from Python objects, for pybind11.

#ifndef SLUICE_PYTHON_NATIVE_CASTERS_H_
#define SLUICE_PYTHON_NATIVE_CASTERS_H_

#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "sluice/comm/value.h"
#include "sluice/python/native/tensor_objects.h"

namespace sluice::python {

namespace py = pybind11;

// Throws a TypeError for an object that no Value can hold.
Value ToValue(py::handle object);
py::object ToObject(const Value& value);

}  // namespace sluice::python

// An undefined tensor is None.
template <>
struct pybind11::detail::type_caster<at::Tensor> {
  PYBIND11_TYPE_CASTER(at::Tensor, const_name("torch.Tensor"));

  bool load(handle object, bool) {
    value = sluice::python::UnwrapTensor(object.ptr());
    return value.defined() || object.is_none();
  }
  static handle cast(const at::Tensor& tensor, return_value_policy, handle) {
    return sluice::python::WrapTensor(tensor);
  }
};

template <>
struct pybind11::detail::type_caster<c10::IValue> {
  PYBIND11_TYPE_CASTER(c10::IValue, const_name("object"));

  bool load(handle object, bool) {
    value = sluice::python::ToValue(object);
    return true;
  }
  static handle cast(const c10::IValue& given, return_value_policy, handle) {
    return sluice::python::ToObject(given).release();
  }
};

#endif  // SLUICE_PYTHON_NATIVE_CASTERS_H_
