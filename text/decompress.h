// Reads a file that may be compressed with gzip or zstd, a block at a time.

#ifndef SLUICE_TEXT_DECOMPRESS_H_
#define SLUICE_TEXT_DECOMPRESS_H_

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace sluice {

// Whether the bytes are the start of a gzip or zstd file.
bool IsCompressed(std::string_view start);

// Calls `visit` with each block of the file's contents, decompressed if need be, and with the number of the file's
// bytes that were read for it. Stops at the first error. A damaged or truncated file is bad input that names the file.
absl::Status ForEachRawBlock(const std::filesystem::path& path,
                             absl::FunctionRef<absl::Status(std::string_view block, int64_t bytes)> visit);

}  // namespace sluice

#endif  // SLUICE_TEXT_DECOMPRESS_H_
