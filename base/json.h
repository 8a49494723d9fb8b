#ifndef SLUICE_BASE_JSON_H_
#define SLUICE_BASE_JSON_H_

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace sluice {

using Json = nlohmann::json;
// Keeps its keys in order, but finds them by linear search, so it is only for what we write.
using OrderedJson = nlohmann::ordered_json;

// Bytes that are not UTF-8 are replaced.
template <typename AnyJson>
std::string ToText(const AnyJson& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// Whether brackets, outside strings, are nested more than 64 deep.
bool NestsTooDeeply(std::string_view json);

// Parses a JSON object nested at most 64 deep. Anything else is bad input.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// The same for a file of at most 64 MiB, which errors name.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

}  // namespace sluice

#endif  // SLUICE_BASE_JSON_H_
