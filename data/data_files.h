// Expands data.path or eval.path into files, and finds the format of each.

#ifndef SLUICE_DATA_DATA_FILES_H_
#define SLUICE_DATA_DATA_FILES_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/formats/formats.h"

namespace sluice {

// Which files of a folder with splits to take.
enum class Split : uint8_t {
  kTrain,
  // None, if the path has no validation split.
  kValidation,
  // The validation split, or else the test split, or else the training split.
  kHeldOut,
  // Every file, as Sluice 0.1 did.
  kAll,
};

// Returns the files that `path` names, sorted by name. `path` is a file, a folder, a glob, or the common prefix of a
// Megatron .bin and .idx file. `format` is the value of data.format. It is bad input unless there is at least one file,
// and the files are all text, all examples or all tokens.
absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format,
                                                    Split split);

}  // namespace sluice

#endif  // SLUICE_DATA_DATA_FILES_H_
