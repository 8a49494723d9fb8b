// Which files a path of the config means, and what they hold.

#ifndef SLUICE_DATA_DATA_FILES_H_
#define SLUICE_DATA_DATA_FILES_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// An llm.c header starts with one of these, a version and the token count.
inline constexpr int32_t kLlmcMagic16 = 20240520;
inline constexpr int32_t kLlmcMagic32 = 20240801;

bool HasLlmcMagic(std::string_view bytes);

struct DataFile {
  std::filesystem::path path;
  // A value of data.format, but not auto.
  std::string format;
  // As text, it would start with a byte order mark, UTF-16 or CRLF.
  bool dressed = false;
};

// Of a file, a folder, a glob or the stem of a Megatron pair, in the order of their names. There is at least one, and
// they are all text, all JSONL or all tokens.
absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format);

}  // namespace sluice

#endif  // SLUICE_DATA_DATA_FILES_H_
