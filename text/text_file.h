// Reads a UTF-8 or UTF-16 text file, which may be compressed, a block at a time.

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

// Calls `visit` with each block of the file as valid UTF-8, and with the number of the file's bytes that the block came
// from. A byte order mark is removed, and CRLF becomes LF. If the file is not UTF-8 or UTF-16 text, returns a
// kInvalidArgument that names the line.
absl::Status ForEachBlock(const std::filesystem::path& path,
                          const std::function<absl::Status(std::string_view text, int64_t bytes)>& visit);

}  // namespace sluice

#endif  // SLUICE_TEXT_TEXT_FILE_H_
