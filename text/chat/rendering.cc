#include "sluice/text/chat/rendering.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <utility>

#include "absl/strings/ascii.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/text/jinja/strings.h"

namespace sluice {
namespace {

using jinja::Value;

size_t CountInk(std::string_view text) { return text.size() - std::ranges::count_if(text, absl::ascii_isspace); }

std::string Ink(std::string_view text) {
  std::string ink;
  std::ranges::remove_copy_if(text, std::back_inserter(ink), absl::ascii_isspace);
  return ink;
}

// A part of the input, which the template may write or drop.
struct Field {
  enum class Kind : uint8_t { kContent, kCallName, kArguments, kIdentifier, kTools, kOther };

  Kind kind;
  int message;
  std::string_view name;
  // The text, if the field is one string.
  std::string_view whole;
  // Whether the template must take the field apart, and not write it as a string literal.
  bool is_structure = false;
  // How many bytes other than white space the field has, and how many of them the output has.
  size_t ink = 0;
  size_t written = 0;
  // The stretch of the output that holds the field, if `begin` is not npos.
  size_t begin = std::string::npos;
  size_t end = 0;
};

// Converts a chat to the template's variables. The source of each string is an index into `fields`.
struct Importer {
  using enum Field::Kind;

  Value Tagged(const OrderedJson& json, Field field) {
    if (json.is_string()) field.whole = json.get_ref<const std::string&>();
    fields.push_back(field);
    return Within(json, static_cast<int32_t>(fields.size()) - 1);
  }

  Value Within(const OrderedJson& json, int32_t source) {
    return jinja::FromJson(json, [&](jinja::Text& text, bool /*is_key*/) {
      text.Attribute(source);
      fields[source].ink += CountInk(text.bytes());
      bytes += std::ssize(text.bytes()) + 16;
    });
  }

  // Converts an object or a list of objects, with `convert` for the value of each key.
  static Value Each(const OrderedJson& json, absl::FunctionRef<Value(std::string_view, const OrderedJson&)> convert) {
    if (json.is_array()) {
      jinja::List list;
      for (const OrderedJson& item : json) list.Add(Each(item, convert));
      return list;
    }
    if (!json.is_object()) return convert("text", json);
    jinja::Dict dict;
    for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>())
      dict.Set(jinja::Text(key), convert(key, value));
    return dict;
  }

  Value OfCall(std::string_view key, const OrderedJson& value, int message) {
    if (key == "type") return jinja::FromJson(value);
    if (key == "function")
      return Each(value, [&](std::string_view inner, const OrderedJson& item) { return OfCall(inner, item, message); });
    const Field::Kind kind = key == "name"        ? kCallName
                             : key == "arguments" ? kArguments
                             : key == "id"        ? kIdentifier
                                                  : kOther;
    return Tagged(value, {kind, message, key, {}, kind == kArguments && value.is_string()});
  }

  Value OfMessage(std::string_view key, const OrderedJson& value, int message) {
    bytes += 16;
    if (key == "role") return jinja::FromJson(value);
    if (key == "tool_calls")
      return Each(value, [&](std::string_view inner, const OrderedJson& item) { return OfCall(inner, item, message); });
    if (key != "content" || !value.is_array() || !At(value.empty() ? value : value[0], "type").is_string())
      return Tagged(value, {key == "content" ? kContent : key == "tool_call_id" ? kIdentifier : kOther, message, key});
    return Each(value, [&](std::string_view inner, const OrderedJson& item) {
      return inner == "type" ? jinja::FromJson(item)
                             : Tagged(item, {inner == "text" ? kContent : kOther, message, inner, {}, true});
    });
  }

  jinja::Dict Variables(const Renderer& renderer, const Chat& chat, bool add_generation_prompt) {
    jinja::Dict variables = *jinja::FromJson(renderer.special_tokens).dict();
    variables.Set("documents", nullptr);
    for (const auto& [name, value] : chat.variables.get_ref<const OrderedJson::object_t&>())
      variables.Set(jinja::Text(name), Tagged(value, {name == "documents" ? kTools : kIdentifier, -1, name}));
    jinja::List messages;
    for (int index = 0; index < std::ssize(chat.messages); ++index)
      messages.Add(Each(chat.messages[index],
                        [&](std::string_view key, const OrderedJson& value) { return OfMessage(key, value, index); }));
    variables.Set("messages", std::move(messages));
    variables.Set("tools", Tagged(chat.tools, {kTools, -1, "tools"}));
    variables.Set("add_generation_prompt", add_generation_prompt);
    return variables;
  }

  std::vector<Field> fields;
  int64_t bytes = 0;
};

// Whether the output holds all of a field, if need be with pieces that the template took out and wrote again itself, as
// some do with <think>.
bool IsWhole(const Field& field, std::string_view text) {
  if (field.written >= field.ink) return true;
  const size_t reach = field.whole.size() + 64;
  const size_t begin = field.begin - std::min(field.begin, reach);
  return !field.whole.empty() &&
         jinja::Search(Ink(text.substr(begin, field.end + reach - begin)), Ink(field.whole)) != std::string::npos;
}

void Judge(const Field& field, const Chat& chat, std::string_view text, Findings& findings) {
  using enum Field::Kind;
  const bool absent = field.begin == std::string::npos;
  if (field.ink == 0 || field.kind == kIdentifier || (!absent && (field.kind == kTools || IsWhole(field, text))))
    return;
  const std::string drops = "the chat template drops ";
  if (field.kind == kTools) return findings.faults.push_back(absl::StrCat(drops, "the example's ", field.name));
  const OrderedJson& message = chat.messages[field.message];
  const auto& role = message["role"].get_ref<const std::string&>();
  const int number = field.message + 1;
  if (absent && field.kind == kCallName) {
    findings.faults.push_back(absl::StrCat(drops, "tool calls (tool_calls) of message ", number));
  } else if (absent && field.kind == kArguments) {
    if (field.whole != "{}")
      findings.faults.push_back(absl::StrCat(drops, "the arguments of tool calls in message ", number));
  } else if (absent && field.kind == kContent && At(message, "tool_calls").empty()) {
    findings.faults.push_back(absl::StrCat(drops, "the ", role, " message (number ", number, ")"));
  } else {
    findings.notes.push_back(absl::StrCat(drops, absent ? "" : "part of ", "the ", field.name.substr(0, 60), " of ",
                                          role == "assistant" ? "an " : "a ", role, " message"));
  }
}

}  // namespace

absl::StatusOr<Rendering> Rendering::Of(const Renderer& renderer, const Chat& chat, bool add_generation_prompt) {
  Importer importer;
  Rendering result;
  try {
    const jinja::Dict variables = importer.Variables(renderer, chat, add_generation_prompt);
    SLUICE_ASSIGN_OR_RETURN(result.text_, renderer.compiled.Render(variables, importer.bytes, renderer.now));
  } catch (const std::exception& error) {
    return BadInput(error.what());
  }
  for (const jinja::Span& span : result.text_.spans()) {
    if (span.source == jinja::Span::kGenerated) {
      // The span of a block comes after those of any blocks within it.
      while (!result.generated_.empty() && result.generated_.back().end > span.begin) result.generated_.pop_back();
      result.generated_.push_back({span.begin, span.end, -1});
      continue;
    }
    Field& field = importer.fields[span.source];
    // A call's name and id may come again in the header of its result, where they are not part of the call.
    const bool repeats = field.kind == Field::Kind::kCallName && field.written >= field.ink;
    if (!repeats && (field.kind != Field::Kind::kIdentifier || field.message < 0))
      result.pieces_.push_back({span.begin, span.end, field.message});
    field.written += CountInk(result.text().substr(span.begin, span.end - span.begin));
    field.begin = std::min(field.begin, span.begin);
    field.end = span.end;
    result.quotes_structure_ = result.quotes_structure_ || (span.quoted && field.is_structure);
  }
  for (const Field& field : importer.fields) Judge(field, chat, result.text(), result.findings_);
  for (const auto& [name, value] : chat.variables.items()) {
    if (name != "documents" && !renderer.compiled.Mentions(name))
      result.findings_.notes.push_back(
          absl::StrCat("the chat template does not use the argument ", name.substr(0, 60)));
  }
  return result;
}

}  // namespace sluice
