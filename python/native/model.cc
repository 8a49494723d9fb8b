#include "sluice/python/native/model.h"

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "ATen/autocast_mode.h"
#include "absl/container/flat_hash_map.h"
#include "sluice/base/hash.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/kv_cache.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/nn/random.h"
#include "sluice/python/native/fused.h"
#include "sluice/runtime/activation_store.h"

namespace sluice::python {
namespace {

struct BuiltStage {
  at::Device device;
  std::map<int, std::vector<const Parameter*>> parameters;
  // Both are filled by the first pass, since the parameters have no tensors before it.
  absl::flat_hash_map<const c10::TensorImpl*, const Parameter*> by_tensor;
  std::optional<Object> in_python;
};

// What Python sees of a LayerContext. It is valid only until the stage's function returns.
class Context {
 public:
  Context(LayerContext& layer, const BuiltStage& stage) : layer_(layer), stage_(stage), random_(stage.device) {}

  LayerContext& layer() const { return layer_; }

  uint64_t Seed(const std::string& name) {
    const uint64_t key = HashText(layer_.microbatch_key, name);
    random_.Seed(key);
    return key;
  }

  // Returns an undefined tensor where the engine's matmul would not do what torch.nn.functional.linear does.
  at::Tensor Linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, bool transposed) const {
    const Parameter* matrix = Find(weight);
    const Parameter* vector = bias.defined() ? Find(bias) : nullptr;
    if (matrix == nullptr || (bias.defined() && (vector == nullptr || bias.dtype() != weight.dtype())) ||
        weight.dim() != 2 || input.layout() != at::kStrided || input.is_nested() || input.dim() == 0 ||
        input.numel() == 0 || weight.numel() == 0 || input.size(-1) != weight.size(transposed ? 0 : 1) ||
        input.device() != weight.device() || !input.is_floating_point())
      return {};
    const c10::DeviceType device = input.device().type();
    const bool casts = at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
    const at::ScalarType dtype = casts ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
    const at::ScalarType of_weight = weight.scalar_type() == at::kFloat ? layer_.precision : weight.scalar_type();
    if (dtype != of_weight || (!casts && weight.scalar_type() != dtype)) return {};
    LinearWeights weights{.weights = {matrix}, .layout = transposed ? WeightLayout::kInOut : WeightLayout::kOutIn};
    if (vector != nullptr) weights.biases = {vector};
    return ApplyLinear(layer_, input.to(dtype).contiguous(), weights);
  }

  at::Tensor Norm(const at::Tensor& input, const at::Tensor& weight, double epsilon, double offset) const {
    const Parameter* gains = Find(weight);
    return gains == nullptr ? at::Tensor() : RmsNorm(input, {gains, nullptr, epsilon, offset});
  }

 private:
  const Parameter* Find(const at::Tensor& tensor) const {
    const auto found = stage_.by_tensor.find(tensor.unsafeGetTensorImpl());
    return found == stage_.by_tensor.end() ? nullptr : found->second;
  }

  LayerContext& layer_;
  const BuiltStage& stage_;
  RandomScope random_;
};

// A tensor that the current ActivationStore holds.
struct Kept {
  ActivationStore::Kept get;
};

Value RunStage(const Object& program, BuiltStage& stage, const Value& input, LayerContext& context) {
  if (!stage.in_python) {
    std::map<int, std::vector<at::Tensor>> tensors;
    for (const auto& [layer, parameters] : stage.parameters) {
      std::vector<at::Tensor>& own = tensors[layer];
      for (const Parameter* parameter : parameters)
        stage.by_tensor[own.emplace_back(parameter->value).unsafeGetTensorImpl()] = parameter;
    }
    stage.in_python =
        program.With([&](const py::object& self) { return Object(self.attr("stage")(tensors, stage.device.str())); });
  }
  Context shown(context, stage);
  return stage.in_python->Call<Value>("run", &shown, input);
}

}  // namespace

ParameterSpec SpecOf(py::handle declaration, const Object& source) {
  const auto name = declaration.attr("name").cast<std::string>();
  const auto like = declaration.attr("like").cast<at::Tensor>();
  return {.name = name,
          .shape = like.sizes().vec(),
          .initializer =
              [source, name](at::Tensor& tensor, const at::Generator& generator) {
                tensor.copy_(source.Call<at::Tensor>("initial_value", name, generator.current_seed()));
              },
          .dtype = like.scalar_type(),
          .trainable = declaration.attr("trainable").cast<bool>(),
          .buffer = declaration.attr("buffer").cast<bool>(),
          .compact = declaration.attr("compact").cast<bool>()};
}

Model ModelOf(const py::object& program) {
  const Object shared(program);
  Model model{.divisible_stages = true};
  const py::object decoder = program.attr("decoder");
  if (const auto limits = decoder.attr("limits").cast<std::optional<std::tuple<int64_t, int64_t, int64_t>>>())
    model.generation = std::make_from_tuple<GenerationLimits>(*limits);
  model.optional_adapters = py::len(decoder.attr("without_adapters")) > 0;
  const auto specs = std::make_shared<std::vector<std::vector<ParameterSpec>>>();
  for (const py::handle layer : program.attr("layers")) {
    model.layers.push_back({.name = layer.attr("name").cast<std::string>(),
                            .cost = layer.attr("cost").cast<double>(),
                            .kind = layer.attr("kind").cast<std::string>()});
    if (const size_t index = specs->size(); index > 0)
      model.layers.back().sample_input = [shared, index](const Value& feed) {
        return shared.Call<Value>("sample_input", index, feed);
      };
    std::vector<ParameterSpec>& own = specs->emplace_back();
    for (const py::handle declaration : layer.attr("declarations")) own.push_back(SpecOf(declaration, shared));
  }
  model.build_stage = [shared, specs](std::span<LayerBuilder> builders) -> Layer {
    const auto stage = std::make_shared<BuiltStage>(builders[0].device());
    for (LayerBuilder& builder : builders) {
      std::vector<const Parameter*>& own = stage->parameters[builder.layer()];
      for (const ParameterSpec& spec : specs->at(builder.layer())) own.push_back(&builder.Declare(spec));
    }
    return
        [shared, stage](const Value& input, LayerContext& context) { return RunStage(shared, *stage, input, context); };
  };
  model.loss = [](const Value& output, const Value&, LayerContext&) {
    const auto& items = output.toTupleRef().elements();
    return LossTerms{items[0].toTensor(), items[1].toTensor()};
  };
  return model;
}

void BindLayerContext(py::module_& module) {
  module.def("rotate", Rotate);
  module.def("causal_attention", CausalAttention);
  py::class_<Kept>(module, "Kept").def("get", [](const Kept& kept) { return kept.get(); });
  py::class_<Context>(module, "Context")
      .def_property_readonly("first_layer", [](const Context& self) { return self.layer().first_layer; })
      .def_property_readonly("end_layer", [](const Context& self) { return self.layer().end_layer; })
      .def_property_readonly("training", [](const Context& self) { return self.layer().training; })
      .def_property_readonly(
          "target", [](const Context& self) { return self.layer().target != nullptr ? *self.layer().target : Value(); })
      .def_property_readonly("offloads", [](const Context&) { return ActivationStore::current() != nullptr; })
      .def_property_readonly("adapters", [](const Context& self) { return self.layer().adapters; })
      .def_property_readonly(
          "decoded",
          [](const Context& self) { return self.layer().paged != nullptr ? self.layer().paged->decoded() : 0; })
      .def_property_readonly("positions", [](const Context& self) { return self.layer().paged->positions; })
      .def("attend",
           [](const Context& self, const at::Tensor& qkv, int64_t head_dim, int64_t group_size, double scale,
              int64_t window, double soft_cap) {
             return SelfAttention(self.layer(), qkv,
                                  {.head_dim = head_dim,
                                   .group_size = group_size,
                                   .scale = scale,
                                   .window = window,
                                   .soft_cap = soft_cap});
           })
      .def("keep",
           [](const Context&, const at::Tensor& tensor) { return Kept{ActivationStore::current()->Keep(tensor)}; })
      .def("seed", &Context::Seed)
      .def("linear", &Context::Linear)
      .def("norm", &Context::Norm)
      .def("add_loss",
           [](const Context& self, const std::string& name, const at::Tensor& sum) { self.layer().AddLoss(name, sum); })
      .def("boundary", [](const Context& self, const Value& result, int layer, bool later_layers_done) {
        return self.layer().boundary(result, layer, later_layers_done);
      });
}

}  // namespace sluice::python
