#include "sluice/python/native/family.h"

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/models/families.h"
#include "sluice/python/native/model.h"

namespace sluice::python {
namespace {

py::object ToObject(const std::optional<Lora>& lora) {
  return lora ? py::object(py::str(lora->ToJson().dump())) : py::none();
}

std::deque<Parameter> Declare(const Object& described, const std::optional<Lora>& lora) {
  return described.With([&](const py::object& self) {
    std::deque<Parameter> parameters;
    for (const py::handle declaration : self.attr("declare")(ToObject(lora)))
      parameters.push_back({SpecOf(declaration, described)});
    return parameters;
  });
}

Model Make(const Object& described, int64_t sequence_length, const std::optional<Lora>& lora) {
  return described.With([&](const py::object& self) {
    Model model = ModelOf(self.attr("program")(sequence_length, ToObject(lora)));
    model.loss = NextTokenLoss;
    if (const auto coefficient = self.attr("router_loss").cast<std::optional<double>>())
      model.auxiliary_losses["router_loss"] = {*coefficient};
    return model;
  });
}

ForeignWeights WeightsOf(const Object& described) {
  const auto check = [described](std::vector<std::string>& unused) {
    std::map<std::string, at::Tensor> stored;
    std::tie(stored, unused) = described.Call<std::pair<decltype(stored), std::vector<std::string>>>("check_weights");
    std::map<std::string, at::ScalarType> dtypes;
    for (const auto& [name, like] : stored) dtypes[name] = like.scalar_type();
    return dtypes;
  };
  return {check, [described](const std::string& name) { return described.Call<at::Tensor>("read_weight", name); }};
}

}  // namespace

void RegisterFamily(const py::object& open) {
  ForeignFamily() = [factory = Object(open)](const ForeignRequest& request) {
    return factory.With([&](const py::object& make) {
      const py::object self =
          make(request.folder.string(), request.name, request.dropout, request.precision, request.trust_remote_code);
      const Object described(self);
      return LanguageModel{.vocabulary_size = self.attr("vocabulary_size").cast<int64_t>(),
                           .max_sequence_length = self.attr("max_sequence_length").cast<int64_t>(),
                           .make = std::bind_front(Make, described),
                           .architecture = self.attr("architecture").cast<std::string>(),
                           .base_prefix = self.attr("base_prefix").cast<std::string>(),
                           .transposed = self.attr("transposed").cast<bool>(),
                           .foreign = WeightsOf(described),
                           .declare = std::bind_front(Declare, described),
                           .files = self.attr("files").cast<std::map<std::string, std::string>>()};
    });
  };
}

}  // namespace sluice::python
