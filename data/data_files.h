// Which files a path of the config means, and what they hold.

#ifndef SLUICE_DATA_DATA_FILES_H_
#define SLUICE_DATA_DATA_FILES_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/formats.h"

namespace sluice {

struct DataFile {
  std::filesystem::path path;
  const DataFormat* format;
  // As text, it would start with a byte order mark, UTF-16 or CRLF.
  bool needs_decoding = false;
};

// Of a file, a folder, a glob or the stem of a Megatron pair, in the order of their names. There is at least one, and
// they are all text, all JSONL or all tokens.
absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format);

}  // namespace sluice

#endif  // SLUICE_DATA_DATA_FILES_H_
