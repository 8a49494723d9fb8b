#include "sluice/config/config_value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "google/protobuf/reflection.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/proto/config.pb.h"
#include "yaml-cpp/emitter.h"

namespace sluice {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The shortest text that reads back as the same number.
std::string FormatNumber(double value) {
  std::array<char, 32> buffer;
  return {buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr};
}

absl::StatusOr<double> ParseNumber(const std::string& text, const proto::Rule& rule) {
  double value = 0;
  if (!absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &value) || !std::isfinite(value)) {
    return BadInput("must be a number, not \"", text, "\"");
  }
  const auto refuse = [&](const char* relation, double limit) {
    return BadInput("must be ", relation, " ", FormatNumber(limit), ", not ", text);
  };
  if (rule.has_min() && value < rule.min()) return refuse("at least", rule.min());
  if (rule.has_max() && value > rule.max()) return refuse("at most", rule.max());
  if (rule.has_above() && value <= rule.above()) return refuse("above", rule.above());
  if (rule.has_below() && value >= rule.below()) return refuse("below", rule.below());
  return value;
}

template <typename Integer>
absl::StatusOr<Integer> ParseInteger(const std::string& text, const proto::Rule& rule) {
  const absl::StatusOr<double> number = ParseNumber(text, proto::Rule());
  if (!number.ok() || *number != std::floor(*number)) return BadInput("must be a whole number, not \"", text, "\"");
  SLUICE_RETURN_IF_ERROR(ParseNumber(text, rule).status());
  if (Integer exact = 0; absl::SimpleAtoi(absl::StrReplaceAll(text, {{"_", ""}}), &exact)) return exact;
  // The text is not a plain integer of this type: it is written like 1e4, or is out of range.
  if (std::abs(*number) > std::min(static_cast<double>(std::numeric_limits<Integer>::max()), 0x1p53)) {
    return BadInput("is too large: ", text);
  }
  return static_cast<Integer>(*number);
}

absl::StatusOr<bool> ParseBool(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return BadInput("must be true or false, not \"", text, "\"");
}

absl::StatusOr<std::string> ParseString(const std::string& text, const proto::Rule& rule,
                                        const std::filesystem::path& folder) {
  if (text.empty()) return BadInput("must not be empty");
  if (rule.has_choices()) {
    const std::vector<std::string> choices = absl::StrSplit(rule.choices(), ' ');
    std::string word = absl::AsciiStrToLower(text);
    if (std::ranges::count(choices, word) == 0) return BadInput("cannot be \"", text, "\"; ", Suggest(text, choices));
    return word;
  }
  if (rule.duration()) {
    std::string compact = absl::StrReplaceAll(text, {{" ", ""}});
    absl::Duration duration;
    if (!absl::ParseDuration(compact, &duration) || duration <= absl::ZeroDuration() ||
        duration == absl::InfiniteDuration()) {
      return BadInput("must be a positive time with a unit, such as 30s or 10m, not \"", text, "\"");
    }
    return compact;
  }
  if (rule.size() && !ParseBytes(text)) return BadInput("must be a size, such as 512KiB or 25MiB, not \"", text, "\"");
  if (rule.hub() && IsHubName(text, folder)) return text;
  if (rule.path()) {
    const char* home = std::getenv("HOME");
    return text.starts_with("~/") && home != nullptr ? home + text.substr(1) : (folder / text).string();
  }
  return text;
}

// Formats the fields that are set as a YAML mapping on one line.
std::string FormatMapping(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  const auto format = [&](std::string* out, const FieldDescriptor* field) {
    // Within braces, more characters need quoting than FormatConfigValue() assumes.
    YAML::Emitter quoted;
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING)
      quoted << YAML::DoubleQuoted << message.GetReflection()->GetString(message, field);
    absl::StrAppend(out, field->name(), ": ", quoted.size() > 0 ? quoted.c_str() : FormatConfigValue(message, field));
  };
  return absl::StrCat("{", absl::StrJoin(fields, ", ", format), "}");
}

}  // namespace

absl::Status ParseConfigValue(const std::string& text, const std::filesystem::path& folder,
                              const FieldDescriptor* field, Message* message) {
  using google::protobuf::Reflection;
  const proto::Rule& rule = field->options().GetExtension(proto::rule);
  const auto store = [&]<typename T>(absl::StatusOr<T> value,
                                     void (Reflection::*set)(Message*, const FieldDescriptor*, T) const,
                                     void (Reflection::*add)(Message*, const FieldDescriptor*, T) const) {
    if (value.ok()) (message->GetReflection()->*(field->is_repeated() ? add : set))(message, field, *value);
    return value.status();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return store(ParseInteger<int32_t>(text, rule), &Reflection::SetInt32, &Reflection::AddInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return store(ParseInteger<int64_t>(text, rule), &Reflection::SetInt64, &Reflection::AddInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return store(ParseNumber(text, rule), &Reflection::SetDouble, &Reflection::AddDouble);
    case FieldDescriptor::CPPTYPE_BOOL:
      return store(ParseBool(text), &Reflection::SetBool, &Reflection::AddBool);
    default:
      return store(ParseString(text, rule, folder), &Reflection::SetString, &Reflection::AddString);
  }
}

std::string FormatConfigValue(const Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (field->is_repeated() && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    YAML::Emitter emitter;
    emitter << YAML::Flow << YAML::BeginSeq;
    for (const std::string& item : reflection.GetRepeatedFieldRef<std::string>(message, field)) emitter << item;
    emitter << YAML::EndSeq;
    return emitter.c_str();
  }
  if (field->is_repeated()) {
    std::vector<std::string> items(reflection.FieldSize(message, field));
    for (int i = 0; i < std::ssize(items); ++i) {
      items[i] = field->message_type() != nullptr ? FormatMapping(reflection.GetRepeatedMessage(message, field, i))
                 : field->cpp_type() == FieldDescriptor::CPPTYPE_INT32
                     ? absl::StrCat(reflection.GetRepeatedInt32(message, field, i))
                     : FormatNumber(reflection.GetRepeatedDouble(message, field, i));
    }
    return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return absl::StrCat(reflection.GetInt32(message, field));
    case FieldDescriptor::CPPTYPE_INT64:
      return absl::StrCat(reflection.GetInt64(message, field));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return FormatNumber(reflection.GetDouble(message, field));
    case FieldDescriptor::CPPTYPE_BOOL:
      return reflection.GetBool(message, field) ? "true" : "false";
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return FormatMapping(reflection.GetMessage(message, field));
    default:
      YAML::Emitter emitter;
      emitter << reflection.GetString(message, field);
      return emitter.c_str();
  }
}

}  // namespace sluice
