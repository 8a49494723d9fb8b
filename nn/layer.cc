#include "sluice/nn/layer.h"

#include <algorithm>

#include "ATen/ops/scalar_tensor.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/nn/random.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

const Value& Find(const SideInputs* inputs, std::string_view name) {
  static const auto* const kNone = new Value;
  return inputs != nullptr && inputs->contains(name) ? inputs->find(name)->second : *kNone;
}

}  // namespace

const Value& LayerContext::SideInput(std::string_view name) const { return Find(side_inputs, name); }

const Value& LayerContext::HostSideInput(std::string_view name) const { return Find(host_side_inputs, name); }

const Parameter& LayerBuilder::Declare(ParameterSpec spec) {
  spec.trainable = spec.trainable && !spec.buffer && !frozen_;
  return parameters_.emplace_back(std::move(spec), layer_);
}

const Parameter& LayerBuilder::Adopt(ParameterSpec spec, const at::Tensor& tensor) {
  const std::string& name = spec.name;
  if (!tensor.is_leaf() || tensor.layout() != at::kStrided) ThrowIfError(BadInput(name, " is not a dense leaf tensor"));
  for (const Parameter& other : parameters_) {
    if (!other.value.is_same(tensor)) continue;
    ThrowIfError(BadInput(other.spec.name, " and ", name,
                          " are one tensor in two layers; give each layer its own, and tie them by name"));
  }
  spec.shape = tensor.sizes().vec();
  spec.dtype = tensor.scalar_type();
  spec.trainable = tensor.requires_grad();
  spec.compact = false;
  Declare(std::move(spec));
  Parameter& parameter = parameters_.back();
  if (device_.is_meta()) return parameter;
  parameter.value = tensor;
  parameter.original = tensor.variable_data().requires_grad_(tensor.requires_grad());
  return parameter;
}

Layer LayerSpec::Build(int index, at::Device device, uint64_t seed, std::deque<Parameter>& parameters) const {
  // Autograd is on while the factory runs, as it usually is where a module is made.
  const c10::AutoGradMode record(true);
  RandomScope random(device.is_meta() ? at::kCPU : device);
  random.Seed(HashText(seed, name));
  LayerBuilder builder(index, device, parameters, frozen, HashText(seed, name));
  absl::StatusOr<Layer> layer = CatchExceptions([&]() -> absl::StatusOr<Layer> { return build(builder); });
  ThrowIfError(WithContext(layer.status(), "layer " + name));
  return *std::move(layer);
}

Loss MeanOverSamples(std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> mean) {
  return [mean = std::move(mean)](const Value& output, const Value& target, LayerContext&) {
    const at::Tensor& tensor = output.toTensor();
    const int64_t samples = tensor.size(0);
    // The mean over no samples would be NaN.
    const at::Tensor sum =
        samples == 0 ? tensor.sum() : mean(tensor, target.isNone() ? at::Tensor() : target.toTensor()).mul(samples);
    return LossTerms{sum, at::scalar_tensor(samples, sum.options().dtype(at::kDouble))};
  };
}

std::vector<BuiltLayer> Model::Build(int first, int end, at::Device device, uint64_t seed,
                                     std::deque<Parameter>& parameters) const {
  std::vector<BuiltLayer> built;
  for (int index = first; index < (build_stage ? first + 1 : end); ++index) {
    const auto before = std::ssize(parameters);
    const auto whole_stage = [&](LayerBuilder&) {
      std::vector<LayerBuilder> builders;
      for (int i = first; i < end; ++i)
        builders.emplace_back(i, device, parameters, layers[i].frozen, HashText(seed, layers[i].name));
      Layer stage = build_stage(builders);
      TORCH_CHECK(std::ranges::is_sorted(parameters.begin() + before, parameters.end(), {}, &Parameter::layer),
                  "build_stage must declare parameters in the order of their layers");
      return stage;
    };
    const LayerSpec spec = build_stage ? LayerSpec{layers[index].name, whole_stage} : layers[index];
    BuiltLayer& layer = built.emplace_back(spec.name, spec.Build(index, device, seed, parameters), index,
                                           build_stage ? end - first : 1);
    for (auto added = parameters.begin() + before; added != parameters.end(); ++added) {
      if (added->spec.buffer) layer.buffers.push_back(&*added);
    }
  }
  if (!build_stage || !divisible_stages) return built;
  std::vector<BuiltLayer> parts;
  for (int index = first; index < end; ++index)
    parts.push_back({.name = layers[index].name, .layer = built[0].layer, .index = index, .divisible = true});
  for (const Parameter* buffer : built[0].buffers) parts[buffer->layer - first].buffers.push_back(buffer);
  return parts;
}

std::deque<Parameter> Model::DeclaredParameters() const {
  std::deque<Parameter> parameters;
  if (!layers.empty()) Build(0, static_cast<int>(layers.size()), at::kMeta, 0, parameters);
  return parameters;
}

}  // namespace sluice
