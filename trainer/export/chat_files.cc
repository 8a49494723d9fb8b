#include "sluice/trainer/export/chat_files.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr char kModelConfig[] = "config.json";
constexpr char kTokenizerConfig[] = "tokenizer_config.json";
constexpr char kGenerationConfig[] = "generation_config.json";

absl::StatusOr<OrderedJson> Parsed(const Files& files, const std::string& name) {
  absl::StatusOr<OrderedJson> json = files.contains(name) ? ParseOrderedJson(files.at(name)) : OrderedJson::object();
  SLUICE_RETURN_IF_ERROR(WithContext(
      json.ok() && !json->is_object() ? BadInput("expected a JSON object") : json.status(), "the model's " + name));
  return json;
}

// Leaves the file as it is if the key has the value already.
absl::Status Set(Files& files, const std::string& name, const char* key, const OrderedJson& value) {
  SLUICE_ASSIGN_OR_RETURN(OrderedJson json, Parsed(files, name));
  if (std::exchange(json[key], value) != value) files[name] = ToText(json, 2) + "\n";
  return absl::OkStatus();
}

absl::StatusOr<std::set<int32_t>> EosIdsIn(const Files& files, const std::string& name) {
  SLUICE_ASSIGN_OR_RETURN(const OrderedJson json, Parsed(files, name));
  std::set<int32_t> ids;
  for (const OrderedJson& id : At(json, "eos_token_id")) {
    if (id.is_number_unsigned()) ids.insert(id.get<int32_t>());
  }
  return ids;
}

}  // namespace

absl::Status SetTemplates(const TemplateSources& templates, Files& files) {
  if (templates.empty()) return absl::OkStatus();
  std::erase_if(files, [](const auto& file) { return file.first.ends_with(".jinja"); });
  OrderedJson listed = OrderedJson::array();
  for (const auto& [name, source] : templates) {
    if (!IsPlainName(name)) return BadInput(source.origin, ": a chat template cannot have the name ", name);
    files[name == kDefaultTemplate ? kTemplateFile : absl::StrCat(kMoreTemplatesFolder, "/", name, ".jinja")] =
        source.text;
    listed.push_back({{"name", name}, {"template", source.text}});
  }
  if (!files.contains(kTokenizerConfig) && !files.contains("tokenizer.json")) return absl::OkStatus();
  return Set(files, kTokenizerConfig, "chat_template",
             listed.size() == 1 && templates.contains(kDefaultTemplate) ? listed[0]["template"] : listed);
}

absl::Status AddStopTokens(const std::set<int32_t>& stops, Files& files) {
  SLUICE_ASSIGN_OR_RETURN(std::set<int32_t> ids, EosIdsIn(files, kGenerationConfig));
  if (std::ranges::includes(ids, stops)) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(std::set<int32_t> of_model, EosIdsIn(files, kModelConfig));
  ids.merge(of_model);
  ids.insert(stops.begin(), stops.end());
  return Set(files, kGenerationConfig, "eos_token_id", ids);
}

absl::Status SetEosToEndOfTurn(const ChatTokenizer& tokenizer, const TemplateSources& templates, Files& files) {
  const std::optional<int32_t> end = tokenizer.EndOfTurn();
  SLUICE_ASSIGN_OR_RETURN(std::set<int32_t> before, EosIdsIn(files, kModelConfig));
  if (const std::optional<int32_t> eos = tokenizer.eos_token_id()) before.insert(*eos);
  if (!end || before.contains(*end)) return absl::OkStatus();
  SLUICE_RETURN_IF_ERROR(AddStopTokens(before, files));
  SLUICE_RETURN_IF_ERROR(Set(files, kModelConfig, "eos_token_id", *end));
  // A template that writes eos_token would then render other text than the model was trained on.
  if (std::ranges::any_of(templates, [](const auto& each) { return absl::StrContains(each.second.text, "eos_token"); }))
    return absl::OkStatus();
  const OrderedJson text = tokenizer.tokenizer().Decode(*end);
  if (files.contains("special_tokens_map.json"))
    SLUICE_RETURN_IF_ERROR(Set(files, "special_tokens_map.json", "eos_token", text));
  return Set(files, kTokenizerConfig, "eos_token", text);
}

}  // namespace sluice
