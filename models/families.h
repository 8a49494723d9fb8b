// The built-in model families, by the model_type of config.json. docs/contributing.md says how to add one.

#ifndef SLUICE_MODELS_FAMILIES_H_
#define SLUICE_MODELS_FAMILIES_H_

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/models/language_model.h"

namespace sluice {

// What a family that is not built in needs to know. `name` is the model's path or hub name as the user gave it.
struct ForeignRequest {
  std::filesystem::path folder;
  std::string name;
  std::optional<double> dropout;
  std::string precision;
  bool trust_remote_code = false;
};

// Describes any model that `transformers` has a class for. The Python package sets it, and it is otherwise empty.
std::function<LanguageModel(const ForeignRequest&)>& ForeignFamily();

// Whether config.json has the model_type of a built-in family.
bool IsBuiltIn(const Json& json);

// Describes a model from its config.json. `dropout`, if it is set, replaces all of the model's dropout rates. An
// unknown model_type, or a setting that its family does not implement, is bad input.
absl::StatusOr<LanguageModel> DescribeModel(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_FAMILIES_H_
