// The built-in model families, by the model_type of config.json. docs/contributing.md says how to add one.

#ifndef SLUICE_MODELS_FAMILIES_H_
#define SLUICE_MODELS_FAMILIES_H_

#include <optional>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/models/language_model.h"

namespace sluice {

// Describes a model from its config.json. `dropout`, if it is set, replaces all of the model's dropout rates. An
// unknown model_type, or a setting that its family does not implement, is bad input.
absl::StatusOr<LanguageModel> DescribeModel(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_FAMILIES_H_
