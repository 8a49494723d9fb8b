#include "sluice/models/families.h"

#include <map>
#include <ranges>
#include <string>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/models/decoder/family_table.h"
#include "sluice/models/gpt2.h"

namespace sluice {

namespace {

std::map<std::string, decltype(&DescribeModel)> Families() {
  std::map<std::string, decltype(&DescribeModel)> families = {{"gpt2", Gpt2FromJson}};
  for (const DecoderFamily& family : DecoderFamilies()) families.emplace(family.model_type, DecoderFromJson);
  return families;
}

}  // namespace

std::function<LanguageModel(const ForeignRequest&)>& ForeignFamily() {
  static auto* const family = new std::function<LanguageModel(const ForeignRequest&)>;
  return *family;
}

bool IsBuiltIn(const Json& json) {
  const Json type = json.value("model_type", Json());
  return type.is_string() && Families().contains(type);
}

absl::StatusOr<LanguageModel> DescribeModel(const Json& json, std::optional<double> dropout) {
  const auto families = Families();
  const Json type = json.value("model_type", Json());
  if (IsBuiltIn(json)) return families.at(type)(json, dropout);
  return BadInput(
      type.is_null() ? "model_type is missing" : "the model_type " + type.dump() + " is not supported",
      "; the built-in ones are ", absl::StrJoin(std::views::keys(families), ", "),
      ". The `sluice` command of the Python package trains any other through transformers; see docs/python.md");
}

}  // namespace sluice
