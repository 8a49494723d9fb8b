#include "sluice/base/json.h"

#include <stdexcept>

#include "sluice/base/file.h"
#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  constexpr int kMaxDepth = 64;
  try {
    Json json = Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
      if (depth > kMaxDepth) throw std::length_error("nested too deeply");
      return true;
    });
    if (!json.is_object()) return BadInput("expected a JSON object, found ", json.type_name());
    return json;
  } catch (const std::exception& error) {
    std::string_view cause = error.what();
    // The library's messages start with an identifier in brackets.
    if (cause.starts_with('[')) cause.remove_prefix(cause.find(' ') + 1);
    return BadInput("not valid JSON: ", cause.substr(0, 200));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  SLUICE_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, size_t{64} << 20));
  absl::StatusOr<Json> json = ParseJsonObject(text);
  if (!json.ok()) return WithContext(json.status(), path.string());
  return json;
}

}  // namespace sluice
