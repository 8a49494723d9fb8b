#include "sluice/tests/fake_gpu/launch.h"

#include "ATen/EmptyTensor.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/empty_strided.h"
#include "ATen/ops/from_blob.h"
#include "sluice/tests/fake_gpu/memory.h"

namespace sluice::fake_gpu {

at::Tensor Launch::OnHost(const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  if (!device_) {
    device_ = tensor.device();
    clock_ = stream().Launch(launched_);
    stream().Drain();
  }
  TORCH_CHECK(tensor.device() == device(), launched_.name, " has tensors on both ", device(), " and ", tensor.device());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  Touch({tensor.data_ptr(), at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()),
         writes},
        launched_.name, stream(), clock_);
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor Launch::ToDevice(const at::Tensor& result) {
  if (!result.defined()) return result;
  at::Tensor tensor = at::empty_strided(result.sizes(), result.strides(), result.options().device(device()));
  OnHost(tensor, /*writes=*/true).copy_(result);
  return tensor;
}

}  // namespace sluice::fake_gpu
