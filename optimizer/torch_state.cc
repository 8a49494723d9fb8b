#include "sluice/optimizer/torch_state.h"

#include <memory>
#include <optional>

#include "ATen/ops/zeros_like.h"
#include "torch/optim/adagrad.h"
#include "torch/optim/adam.h"
#include "torch/optim/adamw.h"
#include "torch/optim/rmsprop.h"
#include "torch/optim/sgd.h"

namespace sluice {
namespace {

namespace optim = torch::optim;
using Holder = std::unique_ptr<optim::OptimizerParamState>;

// Pointers into one parameter's optimizer state.
struct Fields {
  // Null for SGD.
  int64_t* step = nullptr;
  std::map<std::string, at::Tensor*> slots;
  double initial_value = 0;
};

template <typename State>
State& StateIn(Holder& holder) {
  if (holder == nullptr) holder = std::make_unique<State>();
  return static_cast<State&>(*holder);
}

template <typename State, typename Options>
Fields AdamFields(State& state, const Options& options) {
  Fields fields{&state.step(), {{"exp_avg", &state.exp_avg()}, {"exp_avg_sq", &state.exp_avg_sq()}}};
  if (options.amsgrad()) fields.slots["max_exp_avg_sq"] = &state.max_exp_avg_sq();
  return fields;
}

// Returns pointers into the state in `holder`, which is created if it is null, or nullopt for an unknown optimizer.
std::optional<Fields> FieldsOf(const TorchState& of, Holder& holder) {
  const optim::OptimizerOptions& given = of.group.options();
  if (dynamic_cast<optim::Adam*>(&of.optimizer) != nullptr)
    return AdamFields(StateIn<optim::AdamParamState>(holder), static_cast<const optim::AdamOptions&>(given));
  if (dynamic_cast<optim::AdamW*>(&of.optimizer) != nullptr)
    return AdamFields(StateIn<optim::AdamWParamState>(holder), static_cast<const optim::AdamWOptions&>(given));
  if (dynamic_cast<optim::SGD*>(&of.optimizer) != nullptr) {
    if (static_cast<const optim::SGDOptions&>(given).momentum() == 0) return Fields();
    return Fields{nullptr, {{"momentum_buffer", &StateIn<optim::SGDParamState>(holder).momentum_buffer()}}};
  }
  if (dynamic_cast<optim::RMSprop*>(&of.optimizer) != nullptr) {
    auto& state = StateIn<optim::RMSpropParamState>(holder);
    const auto& options = static_cast<const optim::RMSpropOptions&>(given);
    Fields fields{&state.step(), {{"square_avg", &state.square_avg()}}};
    if (options.momentum() > 0) fields.slots["momentum_buffer"] = &state.momentum_buffer();
    if (options.centered()) fields.slots["grad_avg"] = &state.grad_avg();
    return fields;
  }
  if (dynamic_cast<optim::Adagrad*>(&of.optimizer) != nullptr) {
    auto& state = StateIn<optim::AdagradParamState>(holder);
    return Fields{&state.step(),
                  {{"sum", &state.sum()}},
                  static_cast<const optim::AdagradOptions&>(given).initial_accumulator_value()};
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> TorchState::Slots() const {
  Holder scratch;
  const std::optional<Fields> fields = FieldsOf(*this, scratch);
  if (!fields) {
    return absl::FailedPreconditionError(
        "a checkpoint holds the state of torch::optim's Adagrad, Adam, AdamW, RMSprop and SGD, and of no other; "
        "use weights_only, and keep this optimizer's in a file");
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : fields->slots) names.push_back(name);
  return names;
}

std::map<std::string, at::Tensor> TorchState::Tensors() const {
  std::map<std::string, at::Tensor> tensors;
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return tensors;
  const Fields fields = FieldsOf(*this, found->second).value_or(Fields());
  for (const auto& [name, tensor] : fields.slots) tensors[name] = *tensor;
  return tensors;
}

void TorchState::Reset(int64_t updates) const {
  optimizer.state().erase(parameter.unsafeGetTensorImpl());
  Holder holder;
  const Fields fields = FieldsOf(*this, holder).value_or(Fields());
  // SGD recognises its first step by the absence of state.
  if (fields.step == nullptr && (updates == 0 || fields.slots.empty())) return;
  if (fields.step != nullptr) *fields.step = updates;
  for (const auto& [name, tensor] : fields.slots) *tensor = at::zeros_like(parameter).fill_(fields.initial_value);
  optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(holder);
}

}  // namespace sluice
