// Autocast on the double, for the operations that CUDA's autocast runs in 16 bits and in fp32.
#include "ATen/autocast_mode.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "torch/library.h"

namespace sluice::fake_gpu {
namespace {

template <bool kLower>
void CastAndCall(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const at::ScalarType dtype = kLower ? at::autocast::get_autocast_dtype(at::kPrivateUse1) : at::kFloat;
  for (auto value = stack->end() - std::ssize(op.schema().arguments()); value != stack->end(); ++value) {
    if (value->isTensor()) *value = at::autocast::cached_cast(dtype, value->toTensor(), at::kPrivateUse1);
  }
  op.callBoxed(stack);
}

#define SLUICE_OPERATION(name, ...) (#name __VA_OPT__("." #__VA_ARGS__)),

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {AT_FORALL_LOWER_PRECISION_FP(SLUICE_OPERATION)})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&CastAndCall<true>>());
  // CUDA gives the second list an output dtype, to the same effect.
  for (const char* name : {AT_FORALL_FP32(SLUICE_OPERATION) AT_FORALL_FP32_SET_OPT_DTYPE(SLUICE_OPERATION)})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&CastAndCall<false>>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace
}  // namespace sluice::fake_gpu
