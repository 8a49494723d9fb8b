#include "sluice/config/config.h"

#include <set>

#include "absl/log/check.h"
#include "absl/strings/str_split.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/config/config_value.h"
#include "yaml-cpp/depthguard.h"
#include "yaml-cpp/yaml.h"

namespace sluice {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string JoinKey(std::string_view section, std::string_view name) {
  return absl::StrCat(section, section.empty() ? "" : ".", name);
}

// Returns a hint for a key that `section` lacks. Such a key is often valid but placed in the wrong section.
std::string SuggestKey(const std::string& name, const Descriptor& section) {
  const Descriptor& root = *proto::Config::descriptor();
  if (root.FindFieldByName(name) != nullptr) return "it belongs at the top level";
  for (int i = 0; i < root.field_count(); ++i) {
    const Descriptor* other = root.field(i)->message_type();
    if (other != nullptr && other->FindFieldByName(name) != nullptr) {
      return absl::StrCat("did you mean \"", root.field(i)->name(), ": {", name, ": ...}\"?");
    }
  }
  std::vector<std::string> names(section.field_count());
  for (int i = 0; i < section.field_count(); ++i) names[i] = section.field(i)->name();
  return Suggest(name, names);
}

// Merges YAML from one source, the file or the command line, into a config.
class Merger {
 public:
  // An empty `file` stands for the command line.
  Merger(std::filesystem::path file, LoadedConfig& config) : file_(std::move(file)), config_(config) {
    std::error_code ignored;
    folder_ = file_.empty() ? std::filesystem::current_path(ignored)
                            : std::filesystem::absolute(file_, ignored).parent_path();
  }

  absl::Status MergeSection(const YAML::Node& node, const std::string& section, Message& message) {
    if (node.IsNull()) return absl::OkStatus();
    if (!node.IsMap()) {
      return BadInput(Where(node), ": ", section.empty() ? "the file" : section, " must hold keys and values, as in \"",
                      message.GetDescriptor()->field(0)->name(), ": ...\"");
    }
    std::set<std::string> seen;
    for (const auto& entry : node) {
      const std::string& name = entry.first.Scalar();
      const std::string where = Where(entry.first);
      const std::string key = JoinKey(section, name);
      const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
      if (field == nullptr) {
        return BadInput(where, ": unknown key \"", name, "\"", section.empty() ? "" : " in ", section, "; ",
                        SuggestKey(name, *message.GetDescriptor()));
      }
      if (!seen.insert(name).second) return BadInput(where, ": ", key, " is given twice");
      const bool is_section = field->message_type() != nullptr && section.empty();
      if (!is_section) config_.origins[key] = where;
      if (field->message_type() != nullptr && (is_section || !entry.second.IsNull())) {
        SLUICE_RETURN_IF_ERROR(MergeNested(entry.second, key, field, message));
        continue;
      }
      if (absl::Status status = SetField(entry.second, field, message); !status.ok()) {
        return config_.Refuse(key, status.message());
      }
    }
    return absl::OkStatus();
  }

 private:
  std::string Where(const YAML::Node& node) const {
    return file_.empty() ? "command line" : absl::StrCat(file_.string(), ":", node.Mark().line + 1);
  }

  // Merges a field that has keys of its own. A list of such values is replaced as a whole.
  absl::Status MergeNested(const YAML::Node& node, const std::string& key, const FieldDescriptor* field,
                           Message& message) {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    if (!field->is_repeated()) return MergeSection(node, key, *reflection.MutableMessage(&message, field));
    if (!node.IsSequence()) return config_.Refuse(key, "must be a list, as in [{path: a}, {path: b}]");
    reflection.ClearField(&message, field);
    for (const YAML::Node& item : node)
      SLUICE_RETURN_IF_ERROR(MergeSection(item, key, *reflection.AddMessage(&message, field)));
    return absl::OkStatus();
  }

  absl::Status SetField(const YAML::Node& node, const FieldDescriptor* field, Message& message) const {
    message.GetReflection()->ClearField(&message, field);
    if (node.IsNull()) return absl::OkStatus();
    if (!field->is_repeated()) {
      if (!node.IsScalar()) return BadInput("must be a single value, not a ", node.IsMap() ? "section" : "list");
      return ParseConfigValue(node.Scalar(), folder_, field, &message);
    }
    if (!node.IsSequence()) return BadInput("must be a list, as in [a, b]");
    const int items = field->options().GetExtension(proto::rule).items();
    if (items != 0 && node.size() != items) return BadInput("must have ", items, " items, not ", node.size());
    for (const YAML::Node& item : node) {
      SLUICE_RETURN_IF_ERROR(ParseConfigValue(item.Scalar(), folder_, field, &message));
    }
    return absl::OkStatus();
  }

  std::filesystem::path file_;
  std::filesystem::path folder_;
  LoadedConfig& config_;
};

// Returns a hint if `text` has invisible characters that YAML does not accept as white space, or else "".
std::string_view HiddenCause(const std::string& text) {
  if (text.find("\n\t") != std::string::npos) return "; indent with spaces, not tabs";
  if (text.find("\xC2\xA0") != std::string::npos) return "; the file has a non-breaking space";
  return text.find('\r') != std::string::npos && text.find('\n') == std::string::npos ? "; its lines end in CR alone"
                                                                                      : "";
}

absl::StatusOr<YAML::Node> ParseFile(const std::filesystem::path& file) {
  SLUICE_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, size_t{1} << 20));
  try {
    std::vector<YAML::Node> documents = YAML::LoadAll(text);
    std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
    if (documents.size() > 1) {
      return BadInput(file.string(), ":", documents[1].Mark().line + 1, ": a second YAML document starts here");
    }
    return documents.empty() ? YAML::Node() : documents[0];
  } catch (const YAML::DeepRecursion& error) {
    return BadInput(file.string(), ":", error.mark.line + 1, ": not valid YAML: nested too deeply");
  } catch (const YAML::Exception& error) {
    return BadInput(file.string(), ":", error.mark.line + 1, ": not valid YAML: ", error.msg, HiddenCause(text));
  }
}

// Turns "a.b=c" into {a: {b: c}}. Only lists, mappings and null are read as YAML, so a path needs no quoting.
absl::StatusOr<YAML::Node> ParseOverride(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos) return BadInput("command line: expected KEY=VALUE, not \"", text, "\"");
  const std::string value = text.substr(equals + 1);
  YAML::Node node(value);
  try {
    if (value.starts_with('[') || (value.starts_with('{') && value.ends_with('}')) || value == "null")
      node.reset(YAML::Load(value));
  } catch (const YAML::Exception& error) {
    return BadInput("command line: ", text, ": not valid YAML: ", error.msg);
  }
  const std::vector<std::string> names = absl::StrSplit(text.substr(0, equals), '.');
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    YAML::Node parent;
    parent[*name] = node;
    node.reset(parent);
  }
  return node;
}

void AppendSettings(const Message& message, const std::string& section,
                    std::vector<std::pair<std::string, std::string>>& settings) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    const std::string key = JoinKey(section, field->name());
    if (field->message_type() != nullptr && section.empty()) {
      AppendSettings(reflection.GetMessage(message, field), key, settings);
    } else if (field->is_repeated() ? reflection.FieldSize(message, field) > 0
                                    : field->has_default_value() || reflection.HasField(message, field)) {
      settings.emplace_back(key, FormatConfigValue(message, field));
    }
  }
}

absl::Status ApplyOverrides(const std::vector<std::string>& overrides, LoadedConfig& config) {
  for (const std::string& text : overrides) {
    SLUICE_ASSIGN_OR_RETURN(const YAML::Node node, ParseOverride(text));
    SLUICE_RETURN_IF_ERROR(Merger("", config).MergeSection(node, "", config.values));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadedConfig::Refuse(std::string_view key, std::string_view complaint) const {
  const auto origin = origins.find(key);
  return BadInput(origin == origins.end() ? file.string() : origin->second, ": ", key, " ", complaint);
}

absl::StatusOr<LoadedConfig> LoadSettings(const std::vector<std::string>& settings) {
  LoadedConfig config;
  SLUICE_RETURN_IF_ERROR(ApplyOverrides(settings, config));
  return config;
}

absl::StatusOr<LoadedConfig> LoadConfig(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  LoadedConfig config;
  config.file = file;
  SLUICE_ASSIGN_OR_RETURN(const YAML::Node root, ParseFile(file));
  SLUICE_RETURN_IF_ERROR(Merger(file, config).MergeSection(root, "", config.values));
  SLUICE_RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  return config;
}

std::vector<std::pair<std::string, std::string>> ListSettings(const proto::Config& config) {
  std::vector<std::pair<std::string, std::string>> settings;
  AppendSettings(config, "", settings);
  return settings;
}

std::string ConfigToYaml(const proto::Config& config) {
  std::string yaml;
  std::string open_section;
  for (const auto& [key, value] : ListSettings(config)) {
    const auto [section, name] = std::pair<std::string, std::string>(absl::StrSplit(key, '.'));
    if (name.empty()) {
      absl::StrAppend(&yaml, key, ": ", value, "\n");
      continue;
    }
    if (std::exchange(open_section, section) != section) absl::StrAppend(&yaml, section, ":\n");
    absl::StrAppend(&yaml, "  ", name, ": ", value, "\n");
  }
  return yaml;
}

absl::Duration ConfigDuration(std::string_view value) {
  absl::Duration duration;
  CHECK(absl::ParseDuration(value, &duration)) << value;
  return duration;
}

}  // namespace sluice
