// JSON parsing and printing, with limits on size and nesting depth.
#ifndef SLUICE_BASE_JSON_H_
#define SLUICE_BASE_JSON_H_

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace sluice {

using Json = nlohmann::json;
// JSON that keeps its keys in insertion order. Lookup is a linear search, so parse it with base/ordered_json.h.
using OrderedJson = nlohmann::ordered_json;

// Serializes `json`, replacing any bytes that are not valid UTF-8.
template <typename AnyJson>
std::string ToText(const AnyJson& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// Whether brackets, outside strings, are nested more than 64 deep.
bool NestsTooDeeply(std::string_view json);

// Parses a JSON object nested at most 64 deep. Returns kInvalidArgument for anything else.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// Like ParseJsonObject(), for a file of at most 64 MiB. Errors name the file.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

}  // namespace sluice

#endif  // SLUICE_BASE_JSON_H_
