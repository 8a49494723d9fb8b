// Loads a YAML job file against the schema in proto/config.proto.
#ifndef SLUICE_CONFIG_CONFIG_H_
#define SLUICE_CONFIG_CONFIG_H_

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/proto/config.pb.h"

namespace sluice {

struct LoadedConfig {
  // Returns kInvalidArgument with a message that points at where `key`, such as "train.steps", was set: `job.yaml:7:
  // train.steps <complaint>`.
  absl::Status Refuse(std::string_view key, std::string_view complaint) const;

  proto::Config values;
  std::filesystem::path file;
  // Where each key was set, such as "job.yaml:7" or "command line".
  std::map<std::string, std::string, std::less<>> origins;
};

// Reads a file of at most 1 MiB, then applies `overrides` of the form "section.key=value". A null value unsets a key.
absl::StatusOr<LoadedConfig> LoadConfig(const std::filesystem::path& file, const std::vector<std::string>& overrides);
// Like LoadConfig(), with overrides alone and no file.
absl::StatusOr<LoadedConfig> LoadSettings(const std::vector<std::string>& settings);

// Every key that is set or has a default, as ("section.key", YAML value), in the schema's order.
std::vector<std::pair<std::string, std::string>> ListSettings(const proto::Config& config);

// Returns the settings that ListSettings() lists, as YAML that LoadConfig() reads back.
std::string ConfigToYaml(const proto::Config& config);

// Parses the value of a duration key, such as "30s". CHECK-fails on a value that LoadConfig() would have rejected.
absl::Duration ConfigDuration(std::string_view value);

}  // namespace sluice

#endif  // SLUICE_CONFIG_CONFIG_H_
