#include "sluice/python/native/tensor_objects.h"

#include "torch/csrc/autograd/python_variable.h"

namespace sluice::python {

at::Tensor UnwrapTensor(PyObject* object) {
  return THPVariable_Check(object) ? THPVariable_Unpack(object) : at::Tensor();
}

PyObject* WrapTensor(const at::Tensor& tensor) { return THPVariable_Wrap(tensor); }

}  // namespace sluice::python
