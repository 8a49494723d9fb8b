// Tells a Hugging Face Hub repository ID from a local path.
#ifndef SLUICE_BASE_HUB_NAME_H_
#define SLUICE_BASE_HUB_NAME_H_

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/strings/ascii.h"

namespace sluice {

// Whether `text` has the form OWNER/NAME or OWNER/NAME@REVISION, and `folder` has no entry called OWNER.
inline bool IsHubName(std::string_view text, const std::filesystem::path& folder) {
  const auto is_word = [](std::string_view word) {
    return !word.empty() && absl::ascii_isalnum(word[0]) &&
           std::ranges::all_of(word, [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.'; });
  };
  const size_t slash = text.find('/');
  const size_t at = text.find('@');
  std::error_code ignored;
  return slash < at && is_word(text.substr(0, slash)) && is_word(text.substr(slash + 1, at - slash - 1)) &&
         (at == std::string_view::npos || is_word(text.substr(at + 1))) &&
         !exists(folder / text.substr(0, slash), ignored);
}

}  // namespace sluice

#endif  // SLUICE_BASE_HUB_NAME_H_
