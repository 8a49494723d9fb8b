// The file formats of training data. docs/contributing.md says how to add one.

#ifndef SLUICE_DATA_FORMATS_H_
#define SLUICE_DATA_FORMATS_H_

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sluice/base/progress_meter.h"

namespace sluice {

// Where the little-endian tokens lie in a file.
struct TokenLayout {
  int64_t header_bytes = 0;
  int64_t token_bytes = 1;
};

// Takes one example as a JSON object's text, with its line number for messages.
using RecordHandler = absl::FunctionRef<absl::Status(int64_t line, std::string_view json)>;

struct DataFormat {
  // Files of different kinds cannot be mixed in one job.
  enum class Kind : uint8_t { kText, kRecords, kTokens };

  // The value of data.format.
  const char* name;
  Kind kind;
  // Returns whether the file is in this format, judging by its path and first bytes. `data.format: auto` calls it. May
  // be null.
  bool (*detect)(const std::filesystem::path& path, std::string_view start);
  // For kTokens and kText: checks the whole file's `bytes`, and returns where its tokens are.
  absl::StatusOr<TokenLayout> (*layout)(const std::filesystem::path& path, std::string_view bytes);
  // For kRecords: calls `handle` for each example, and tells `progress` the bytes that it has read.
  absl::Status (*read)(const std::filesystem::path& path, ProgressMeter& progress, RecordHandler handle);
};

// Returns the format called `name`, the value of data.format. For "auto", detects the format from `path` and `start`,
// the file's first bytes. A file of no known format is bad input.
absl::StatusOr<const DataFormat*> FindDataFormat(std::string_view name, const std::filesystem::path& path,
                                                 std::string_view start);

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_H_
