// Expands data.path or eval.path into files, and finds the format of each.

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
  // Whether the file, read as text, is UTF-16, starts with a byte order mark, or has CRLF line ends near its start.
  bool needs_decoding = false;
};

// Returns the files that `path` names, sorted by name. `path` is a file, a folder, a glob, or the common prefix of a
// Megatron .bin and .idx file. `format` is the value of data.format. It is bad input unless there is at least one file,
// and the files are all text, all JSONL or all tokens.
absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format);

}  // namespace sluice

#endif  // SLUICE_DATA_DATA_FILES_H_
