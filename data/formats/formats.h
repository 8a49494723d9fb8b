// The file formats of training data. docs/contributing.md says how to add one.

#ifndef SLUICE_DATA_FORMATS_FORMATS_H_
#define SLUICE_DATA_FORMATS_FORMATS_H_

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/data/formats/record.h"
#include "sluice/data/formats/token_files.h"

namespace sluice {

struct DataFormat {
  // Files of different kinds cannot be mixed in one source.
  enum class Kind : uint8_t { kText, kRecords, kTokens };

  // The value of data.format.
  const char* name;
  Kind kind;
  // Returns whether the file is in this format, judging by its path and first bytes. `data.format: auto` calls it. May
  // be null.
  bool (*detect)(const std::filesystem::path& path, std::string_view start);
  // For kTokens and kText: checks the whole file's `bytes`, and returns where its tokens are.
  absl::StatusOr<TokenLayout> (*layout)(const std::filesystem::path& path, std::string_view bytes);
  // For kRecords: passes each example to the sink.
  absl::Status (*read)(const std::filesystem::path& path, const RecordSink& sink);
};

struct DataFile {
  // Finds the file's format, which `format`, the value of data.format, names or leaves to be detected. A file of no
  // known format is bad input.
  static absl::StatusOr<DataFile> Open(const std::filesystem::path& path, std::string_view format);

  std::filesystem::path path;
  const DataFormat* format;
  // Whether the bytes of a text are not its tokens as they stand, even with `data.tokenizer: bytes`.
  bool needs_decoding = false;
};

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_FORMATS_H_
