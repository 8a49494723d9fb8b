#include "sluice/models/families.h"

#include <map>
#include <ranges>
#include <string>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/models/gpt2.h"
#include "sluice/models/llama.h"

namespace sluice {

absl::StatusOr<LanguageModel> DescribeModel(const Json& json, std::optional<double> dropout) {
  const std::map<std::string, decltype(&DescribeModel)> families = {
      {"gpt2", Gpt2FromJson},   {"llama", LlamaFromJson}, {"mistral", LlamaFromJson},
      {"qwen2", LlamaFromJson}, {"qwen3", LlamaFromJson},
  };
  const Json type = json.value("model_type", Json());
  if (type.is_string() && families.contains(type)) return families.at(type)(json, dropout);
  return BadInput(type.is_null() ? "model_type is missing" : "the model_type " + type.dump() + " is not supported",
                  "; the supported ones are ", absl::StrJoin(std::views::keys(families), ", "));
}

}  // namespace sluice
