#ifndef SLUICE_BASE_JSON_H_
#define SLUICE_BASE_JSON_H_

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace sluice {

using Json = nlohmann::ordered_json;

// Parses a JSON object nested at most 64 deep. Anything else is bad input.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// The same for a file of at most 64 MiB, which errors name.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

}  // namespace sluice

#endif  // SLUICE_BASE_JSON_H_
