#include "sluice/nn/module.h"

#include <set>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/runtime/exceptions.h"
#include "torch/nn/module.h"

namespace sluice::internal {

Layer AdoptModule(LayerBuilder& builder, const std::string& name, const std::shared_ptr<torch::nn::Module>& module,
                  const Ties& ties, std::function<Value(const Value&)> call) {
  if (module == nullptr) ThrowIfError(BadInput("its factory returned no module"));
  const torch::OrderedDict<std::string, at::Tensor> parameters = module->named_parameters();
  std::map<const c10::TensorImpl*, std::string> shared;
  for (const auto& [own, global] : ties) {
    if (!parameters.contains(own))
      ThrowIfError(BadInput("it has no parameter \"", own, "\" to tie; ", Suggest(own, parameters.keys())));
    shared[parameters[own].unsafeGetTensorImpl()] = global;
  }
  // A tensor that the module holds twice goes by its first name, as in Python.
  std::set<const c10::TensorImpl*> seen;
  for (const bool buffers : {false, true}) {
    for (const auto& item : buffers ? module->named_buffers() : parameters) {
      if (!seen.insert(item->unsafeGetTensorImpl()).second) continue;
      const auto tie = shared.find(item->unsafeGetTensorImpl());
      const bool tied = tie != shared.end();
      builder.Adopt({.name = tied ? tie->second : name + "." + item.key(), .buffer = buffers, .must_be_tied = tied},
                    *item);
    }
  }
  return [module, call = std::move(call)](const Value& input, LayerContext& context) {
    if (context.training) return call(input);
    // modules() lists parents first, so a submodule that the user keeps in eval mode is restored to eval mode.
    std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
    for (const auto& part : module->modules()) modes.emplace_back(part, part->is_training());
    const absl::Cleanup restore = [&] {
      for (const auto& [part, training] : modes) part->train(training);
    };
    module->eval();
    return call(input);
  };
}

}  // namespace sluice::internal
