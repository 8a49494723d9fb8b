// Converts single config values between text and the fields of proto/config.proto.
#ifndef SLUICE_CONFIG_CONFIG_VALUE_H_
#define SLUICE_CONFIG_CONFIG_VALUE_H_

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace sluice {

// Checks `text` against the field's type and rule, then sets the field, or appends to it if it is a list. A relative
// path is resolved against `folder`. An error message is worded to follow the key's name: "must be at least 1, not 0".
absl::Status ParseConfigValue(const std::string& text, const std::filesystem::path& folder,
                              const google::protobuf::FieldDescriptor* field, google::protobuf::Message* message);

// The field's value, a scalar, a list or a mapping, as YAML on one line.
std::string FormatConfigValue(const google::protobuf::Message& message, const google::protobuf::FieldDescriptor* field);

}  // namespace sluice

#endif  // SLUICE_CONFIG_CONFIG_VALUE_H_
