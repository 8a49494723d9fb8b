#include "sluice/engine/execution/boundary.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "c10/util/strides.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

constexpr int64_t kAlignment = 64;

at::Tensor AsIfTransferred(const at::Tensor& tensor, bool shared = false) {
  if (tensor.layout() != at::kStrided) return tensor.detach();
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
  // is_contiguous() would accept any stride on a dimension of size 1.
  if (!shared && aligned && tensor.strides() == at::IntArrayRef(c10::contiguous_strides(tensor.sizes())))
    return tensor.detach();
  return tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

Value CrossBoundary(const Value& value, const std::function<void()>& on_gradient) {
  std::vector<at::Tensor> earlier;
  return MapTensors(value, [&](const at::Tensor& tensor) {
    const bool shared = tensor.has_storage() && std::ranges::any_of(earlier, [&](const at::Tensor& other) {
                          return other.has_storage() && other.storage().is_alias_of(tensor.storage());
                        });
    earlier.push_back(tensor);
    if (!tensor.requires_grad()) return AsIfTransferred(tensor, shared);
    return WithGradientRule(tensor, [&] { return AsIfTransferred(tensor, shared); },
                            {.backward = [on_gradient](const at::Tensor& gradient, const at::Tensor&) {
                              on_gradient();
                              return AsIfTransferred(gradient);
                            }});
  });
}

}  // namespace sluice
