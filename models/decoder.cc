#include "sluice/models/decoder.h"

#include <map>

#include "ATen/ops/empty.h"
#include "ATen/ops/tensor.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/nn/backend/reference_scope.h"

namespace sluice {

Decoder::Decoder(const Model& model, at::Device device,
                 const std::function<void(const std::string&, const at::Tensor&)>& load)
    : device_(device) {
  for (const LayerSpec& spec : model.layers)
    layers_.emplace_back(spec.Build(static_cast<int>(layers_.size()), device, 0, parameters_), Decoding());
  std::map<std::string, at::Tensor> loaded;
  for (Parameter& parameter : parameters_) {
    at::Tensor& tensor = loaded[parameter.spec.name];
    if (!tensor.defined()) {
      tensor = at::empty(parameter.spec.shape, at::device(device).dtype(parameter.spec.dtype));
      load(parameter.spec.name, tensor);
    }
    parameter.Bind(tensor);
  }
}

int32_t Decoder::Next(std::span<const int32_t> tokens, const Sampling& sampling, const at::Generator& generator) {
  const c10::DeviceGuard on_device(device_);
  const c10::NoGradGuard no_graph;
  // Our own products are tuned for many rows.
  const ReferenceScope plain;
  WeightGradientQueue unused;
  Value value = at::tensor(at::ArrayRef(tokens.data(), tokens.size())).to(device_, at::kLong).unsqueeze(0);
  for (auto& [layer, decoding] : layers_) {
    LayerContext context{.weight_gradients = unused, .training = false, .decoding = &decoding};
    value = layer(value, context);
    decoding.position += std::ssize(tokens);
  }
  const at::Tensor logits = value.toTensor().flatten().cpu().to(at::kDouble);
  if (sampling.temperature == 0) return logits.argmax().item<int32_t>();
  const auto [odds, order] = logits.div(sampling.temperature).softmax(0).sort(0, /*descending=*/true);
  const at::Tensor kept = odds.masked_fill(odds.cumsum(0).sub(odds).gt(sampling.top_p), 0);
  return order[kept.multinomial(1, /*replacement=*/false, generator).item<int64_t>()].item<int32_t>();
}

}  // namespace sluice
