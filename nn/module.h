// Makes layers from torch::nn modules and from plain functions.
#ifndef SLUICE_NN_MODULE_H_
#define SLUICE_NN_MODULE_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "sluice/nn/layer.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace sluice {

// Tied weights: maps a module's own name for a parameter to the global name of the parameter that it shares, as in
// {{"weight", "embed.weight"}}. The first layer that uses a parameter gives its initial value.
using Ties = std::map<std::string, std::string>;

namespace internal {

// Declares the module's parameters and buffers, and returns a layer that runs `call`, in eval mode when not training.
Layer AdoptModule(LayerBuilder& builder, const std::string& name, const std::shared_ptr<torch::nn::Module>& module,
                  const Ties& ties, std::function<Value(const Value&)> call);

template <typename Result, typename Module>
void TakesValue(Result (Module::*)(const Value&));
template <typename Result, typename Module>
void TakesValue(Result (Module::*)(Value));

struct CallForward {
  template <typename Module>
  Value operator()(Module& module, const Value& input) const {
    if constexpr (requires { TakesValue(&Module::forward); }) {
      return module.forward(input);
    } else {
      const auto unpacked = input.isTuple() ? input.toTupleRef().elements().vec() : std::vector<Value>{input};
      return Spread(module, unpacked);
    }
  }

  // Moves the items into the argument list one by one.
  template <typename Module, typename... Tensors>
  static Value Spread(Module& module, const std::vector<Value>& items, const Tensors&... tensors) {
    constexpr size_t kTaken = sizeof...(tensors);
    if constexpr (kTaken > 0 && requires { Value(module.forward(tensors...)); }) {
      if (kTaken == items.size()) return module.forward(tensors...);
    }
    if constexpr (kTaken < 4) {
      if (kTaken < items.size() && items[kTaken].isTensor())
        return Spread(module, items, tensors..., items[kTaken].toTensor());
    }
    TORCH_CHECK(false, "its forward() does not take this input of ", items.size(),
                " item(s) as up to four tensors; give ModuleLayer() a function that calls it");
  }
};

}  // namespace internal

// Makes a layer from a module. `make` returns the module: a holder such as torch::nn::Linear, or a shared_ptr. The
// module's parameters and buffers get the names that they would have if it were registered as `name` in a parent. Its
// random initial values are seeded from the job's seed and `name`. The module is moved to the rank's device, and is in
// eval mode during Pipeline::Forward().
//
// `call` takes the module, by reference, and the input, and returns the output. The default gives forward() the whole
// Value if it takes one, and otherwise a tensor, or a tuple's tensors as separate arguments.
template <typename Make, typename Call = internal::CallForward>
LayerSpec ModuleLayer(const std::string& name, Make make, const Ties& ties = {}, Call call = {}) {
  return {name, [=, make = std::move(make), call = std::move(call)](LayerBuilder& builder) {
            const auto module = [](const auto& made) {
              if constexpr (requires { made.ptr(); }) {
                return made.ptr();
              } else {
                return made;
              }
            }(make());
            return internal::AdoptModule(builder, name, module, ties,
                                         [=](const Value& input) -> Value { return call(*module, input); });
          }};
}

// A layer without parameters, from a function of a Value or of a tensor.
template <typename Function>
LayerSpec FunctionLayer(std::string name, Function function) {
  return {std::move(name), [function = std::move(function)](LayerBuilder&) -> Layer {
            return [=](const Value& input, LayerContext&) -> Value {
              if constexpr (std::is_invocable_v<const Function&, const Value&>) {
                return function(input);
              } else {
                return function(input.toTensor());
              }
            };
          }};
}

}  // namespace sluice

#endif  // SLUICE_NN_MODULE_H_
