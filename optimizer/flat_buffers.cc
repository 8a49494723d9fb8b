#include "sluice/optimizer/flat_buffers.h"

#include <map>
#include <utility>

#include "ATen/ops/zeros.h"
#include "sluice/nn/parameter.h"

namespace sluice {
namespace {

int64_t PaddedSize(const ParameterInfo& info) {
  const auto line = static_cast<int64_t>(64 / c10::elementSize(info.dtype));
  return (info.numel() + line - 1) / line * line;
}

// A tensor over part of `flat` that is no view to autograd, and so has a version counter of its own.
at::Tensor Part(const at::Tensor& flat, int64_t offset, const ParameterInfo& info) {
  return flat.narrow(0, offset, info.numel()).view(info.shape).variable_data();
}

void Bind(const ParameterInfo& info, const at::Tensor& value, const at::Tensor& first_gradient) {
  for (const ParameterInfo::Use& use : info.uses) {
    if (use.local == nullptr) continue;
    use.local->value = value.variable_data().requires_grad_(info.trainable);
    if (!info.trainable) continue;
    use.local->gradient = use.local == info.FirstLocal() ? first_gradient : at::zeros(info.shape, value.options());
    // Autograd adds in place to a gradient that is already there.
    use.local->value.mutable_grad() = use.local->gradient;
  }
}

}  // namespace

std::vector<FlatBuffer> AllocateParameters(const ParameterTable& table, at::Device device) {
  std::map<std::pair<at::ScalarType, bool>, std::vector<const ParameterInfo*>> groups;
  for (const ParameterInfo& info : table.entries()) {
    if (info.FirstLocal() == nullptr) continue;
    if (info.trainable) {
      groups[{info.dtype, info.shape.size() >= 2}].push_back(&info);
    } else {
      Bind(info, at::zeros(info.shape, at::device(device).dtype(info.dtype)), {});
    }
  }
  std::vector<FlatBuffer> buffers;
  for (const auto& [key, members] : groups) {
    int64_t size = 0;
    for (const ParameterInfo* info : members) size += PaddedSize(*info);
    const at::TensorOptions options = at::device(device).dtype(key.first);
    const FlatBuffer& buffer = buffers.emplace_back(at::zeros({size}, options), at::zeros({size}, options), key.second);
    int64_t offset = 0;
    for (const ParameterInfo* info : members) {
      Bind(*info, Part(buffer.values, offset, *info), Part(buffer.gradients, offset, *info));
      offset += PaddedSize(*info);
    }
  }
  return buffers;
}

}  // namespace sluice
