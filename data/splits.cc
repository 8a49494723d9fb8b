#include "sluice/data/splits.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "yaml-cpp/yaml.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using SplitMember = std::vector<fs::path> Splits::*;

// Returns the split that a word in `name` stands for, or null. The last such word counts.
SplitMember SplitNamedIn(const std::string& name) {
  SplitMember split = nullptr;
  const std::string lower = absl::AsciiStrToLower(name);
  for (const std::string_view word : absl::StrSplit(lower, absl::ByAnyChar("/-._ 0123456789"))) {
    if (word == "train" || word == "training") split = &Splits::train;
    if (word == "validation" || word == "valid" || word == "val" || word == "dev") split = &Splits::validation;
    if (word == "test" || word == "testing" || word == "eval" || word == "evaluation") split = &Splits::test;
  }
  return split;
}

bool IsDescription(const fs::path& path) {
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  return name.starts_with("readme") || name.starts_with("license") || name.starts_with("citation") ||
         std::ranges::count(std::array{"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"},
                            name) > 0 ||
         std::ranges::count(
             std::array{".md", ".py", ".ipynb", ".yaml", ".yml", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf"},
             fs::path(name).extension()) > 0;
}

bool IsTable(const fs::path& path) {
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  return !IsDescription(path) &&
         std::ranges::any_of(std::array{".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"},
                             [&](const char* extension) { return absl::StrContains(name, extension); });
}

// Returns the patterns of each split of the README's one or default subset. Throws if the README has an unexpected
// form.
absl::StatusOr<std::map<std::string, std::vector<std::string>>> PatternsIn(const YAML::Node& configs) {
  std::vector<std::string> names;
  std::optional<YAML::Node> chosen;
  for (const YAML::Node& config : configs) {
    names.push_back(config["config_name"].as<std::string>("default"));
    if (configs.size() == 1 || config["default"].as<bool>(false) || (!chosen && names.back() == "default"))
      chosen.emplace(config);
  }
  if (!chosen)
    return BadInput("has the subsets ", absl::StrJoin(names, ", ").substr(0, 300),
                    "; name the folder or the files of one");
  const YAML::Node& config = *chosen;
  const fs::path below = config["data_dir"].as<std::string>("");
  std::map<std::string, std::vector<std::string>> patterns;
  const auto each = [](const YAML::Node& node) {
    return node.IsSequence() ? node.as<std::vector<YAML::Node>>() : std::vector{node};
  };
  if (!config["data_files"]) patterns[""].push_back(below / "*");
  for (const YAML::Node& entry : config["data_files"] ? each(config["data_files"]) : std::vector<YAML::Node>()) {
    for (const YAML::Node& path : each(entry.IsMap() ? entry["path"] : entry))
      patterns[entry.IsMap() ? entry["split"].as<std::string>() : "train"].push_back(
          (below / path.as<std::string>()).lexically_normal());
  }
  return patterns;
}

absl::StatusOr<std::map<std::string, std::vector<std::string>>> ReadPatterns(const fs::path& readme) {
  const std::string text = ReadFile(readme, size_t{16} << 20).value_or("");
  try {
    const YAML::Node card = text.starts_with("---") ? YAML::Load(text.substr(0, text.find("\n---"))) : YAML::Node();
    if (card.IsMap() && card["configs"] && card["configs"].size() > 0 && card["configs"][0].IsMap())
      return PatternsIn(card["configs"]);
  } catch (const YAML::Exception& error) {
    return BadInput("cannot read the configs in its README.md: ", error.msg, "; name the files with a glob");
  }
  return std::map<std::string, std::vector<std::string>>();
}

Splits ByNames(const fs::path& folder, const std::vector<fs::path>& files) {
  const auto split_of = [&](const fs::path& file) { return SplitNamedIn(file.lexically_relative(folder)); };
  const bool has_splits = std::ranges::count(files, &Splits::train, split_of) > 0;
  const bool is_data_set = has_splits || std::ranges::any_of(files, IsTable);
  Splits splits;
  for (const fs::path& file : files) {
    const SplitMember split = has_splits ? split_of(file) : nullptr;
    if (split != nullptr || !is_data_set || !IsDescription(file))
      (splits.*(split == nullptr ? &Splits::train : split)).push_back(file);
  }
  return splits;
}

}  // namespace

absl::StatusOr<Splits> FindSplits(const fs::path& folder, std::vector<fs::path> files) {
  SLUICE_ASSIGN_OR_RETURN(auto patterns, ReadPatterns(folder / "README.md"));
  const auto matching = [&](const std::string& split) {
    std::vector<fs::path> found;
    std::ranges::copy_if(files, std::back_inserter(found), [&](const fs::path& file) {
      return std::ranges::any_of(patterns[split], [&](const std::string& pattern) {
        return fnmatch(absl::StrReplaceAll(pattern, {{"**/", "*"}}).c_str(), file.lexically_relative(folder).c_str(),
                       0) == 0 &&
               !IsDescription(file);
      });
    });
    return found;
  };
  if (patterns.contains("")) files = matching("");
  if (patterns.empty() || patterns.contains("")) return ByNames(folder, files);
  Splits splits;
  std::vector<std::string> for_training;
  for (const auto& [name, unused] : patterns) {
    const SplitMember split = SplitNamedIn(name);
    if (split != nullptr && split != &Splits::train) {
      if ((splits.*split).empty()) splits.*split = matching(name);
    } else if (name == "train" || !patterns.contains("train")) {
      for_training.push_back(name);
      splits.train = matching(name);
    }
  }
  if (for_training.size() > 1)
    return BadInput("has the splits ", absl::StrJoin(for_training, ", ").substr(0, 300),
                    "; name the files of one with a glob");
  return splits;
}

}  // namespace sluice
