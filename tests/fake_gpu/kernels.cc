// Runs LibTorch's operations for the double: each takes its turn on the current stream, and then its CPU kernel does
// the work in place. Operands on different devices are refused, as they are by CUDA.
#include <optional>
#include <utility>
#include <vector>

#include "ATen/Context.h"
#include "ATen/EmptyTensor.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/_reshape_alias_native.h"
#include "ATen/ops/as_strided_native.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/unfold_native.h"
#include "ATen/ops/view_native.h"
#include "c10/core/DeviceGuard.h"
#include "sluice/tests/fake_gpu/launch.h"
#include "sluice/tests/fake_gpu/memory.h"
#include "sluice/tests/fake_gpu/stream.h"
#include "torch/library.h"

namespace sluice::fake_gpu {
namespace {

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &DeviceMemory(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &DeviceMemory(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

// Gives `tensor` the memory and shape of `source`.
void Become(const at::Tensor& tensor, const at::Tensor& source) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(source.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), 0);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): ATen's signature.
const at::Tensor& Resize(const at::Tensor& self, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (self.sizes() == sizes) return self;
  if (c10::multiply_integers(sizes) == self.numel()) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  } else {
    TORCH_CHECK(self.numel() == 0, "the fake GPU does not keep the contents of a resized tensor");
    Become(self, at::empty(sizes, self.options(), format));
  }
  return self;
}

// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor CopyFrom(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  Launch launch("a copy");
  const at::Tensor from = launch.OnHost(source, /*writes=*/false);
  launch.OnHost(destination, /*writes=*/true).copy_(from);
  for (const at::Tensor& side : {source, destination}) {
    if (!side.is_cpu() || side.numel() == 0) continue;
    // CUDA copies asynchronously only straight to or from pinned memory.
    if (!non_blocking || !side.is_contiguous() || !IsPinned(side.data_ptr())) SynchroniseHost(launch.stream());
  }
  return destination;
}

template <typename Replace>
c10::IValue MapArgument(const c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) return replace(value.toTensor());
  if (value.isDevice()) return at::Device(at::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(MapArgument(item, replace));
  return list;
}

// CPU kernels draw from the CPU's generator, so the device's stands in for it while they run.
void SwapGenerators(at::Device device) {
  at::Generator cpu = at::globalContext().defaultGenerator(at::kCPU);
  at::Generator own = at::globalContext().defaultGenerator(device);
  const at::Tensor state = cpu.get_state();
  cpu.set_state(own.get_state());
  own.set_state(state);
}

void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Launch launch(schema.name());
  // The device's tensors that the operation writes, and what stands for each.
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  const size_t first = stack->size() - schema.arguments().size();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    TORCH_CHECK(alias == nullptr || alias->isWrite(), "the fake GPU lacks the view ", schema.name());
    (*stack)[first + i] = MapArgument((*stack)[first + i], [&](const at::Tensor& tensor) {
      // CUDA takes a scalar from the CPU in most places, but not in the fused optimizers.
      TORCH_CHECK(
          !tensor.defined() || !tensor.is_cpu() || (tensor.dim() == 0 && !schema.name().starts_with("aten::_fused")),
          schema.name(), " has its argument ", schema.arguments()[i].name(), " on the CPU and others on the device");
      at::Tensor stand_in = launch.OnHost(tensor, alias != nullptr);
      if (alias != nullptr) written.emplace_back(tensor, stand_in);
      return stand_in;
    });
  }

  const bool random = op.hasTag(at::Tag::nondeterministic_seeded);
  if (random) SwapGenerators(launch.device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (random) SwapGenerators(launch.device());
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape))
    SynchroniseHost(launch.stream());

  for (const auto& [tensor, stand_in] : written) {
    if (tensor.sizes() != stand_in.sizes()) Become(tensor, launch.ToDevice(stand_in));
  }
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = MapArgument((*stack)[i], [&](const at::Tensor& result) {
      for (const auto& [tensor, stand_in] : written) {
        if (stand_in.is_same(result)) return tensor;
      }
      return launch.ToDevice(result);
    });
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", CopyFrom);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  // LibTorch lets set_data() move a dense tensor between the CPU and CUDA, but does not know this device.
  library.impl("_has_compatible_shallow_copy_type", [](const at::Tensor& self, const at::Tensor& from) {
    return self.layout() == at::kStrided && from.layout() == at::kStrided;
  });
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

// CopyFrom() resolves these bits itself. LibTorch would do so by another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
}

}  // namespace
}  // namespace sluice::fake_gpu
