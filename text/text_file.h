// Reads a text file as people save them, a block at a time.

#ifndef SLUICE_TEXT_TEXT_FILE_H_
#define SLUICE_TEXT_TEXT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

#include "absl/status/status.h"

namespace sluice {

// Whether the bytes are the start of UTF-16 text, with or without a byte order mark.
bool IsUtf16(std::string_view bytes);

// Gives `visit` valid UTF-8, without a byte order mark and with LF for CRLF, and how many of the file's bytes that
// took. The file is UTF-8 or UTF-16. Anything else is bad input that names the line.
absl::Status ForEachBlock(const std::filesystem::path& path,
                          const std::function<absl::Status(std::string_view text, int64_t bytes)>& visit);

}  // namespace sluice

#endif  // SLUICE_TEXT_TEXT_FILE_H_
