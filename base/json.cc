#include "sluice/base/json.h"

#include <stdexcept>

#include "sluice/base/file.h"
#include "sluice/base/status.h"

namespace sluice {

bool NestsTooDeeply(std::string_view json) {
  constexpr int kMaxDepth = 64;
  bool quoted = false;
  for (int64_t i = 0, depth = 0; i < std::ssize(json); ++i) {
    const char c = json[i];
    quoted ^= c == '"';
    if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      return true;
    }
  }
  return false;
}

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  // Depth is checked up front, because checking it in the parser's callback takes quadratic time on a long list.
  if (NestsTooDeeply(text)) return BadInput("not valid JSON: nested too deeply");
  try {
    Json json = Json::parse(text);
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
