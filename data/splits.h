// Tells the splits of a data set apart, in a folder as the Hugging Face Hub stores it.

#ifndef SLUICE_DATA_SPLITS_H_
#define SLUICE_DATA_SPLITS_H_

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct Splits {
  std::vector<std::filesystem::path> train;
  std::vector<std::filesystem::path> validation;
  std::vector<std::filesystem::path> test;
};

// Sorts `files`, which are all those in `folder`, by the `configs` in its README.md, or else by words such as "train"
// and "validation" in their paths. Files that describe the data set are left out. If nothing shows splits, all files
// are for training. It is bad input if the README leaves a choice of subsets or training splits.
absl::StatusOr<Splits> FindSplits(const std::filesystem::path& folder, std::vector<std::filesystem::path> files);

}  // namespace sluice

#endif  // SLUICE_DATA_SPLITS_H_
