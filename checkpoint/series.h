// A folder of checkpoints that are named step-N. Only one process may change it at a time.

#ifndef SLUICE_CHECKPOINT_SERIES_H_
#define SLUICE_CHECKPOINT_SERIES_H_

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

class CheckpointSeries {
 public:
  explicit CheckpointSeries(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path PathOf(int64_t step) const;
  // Returns the steps that have a checkpoint, newest first. A missing folder gives an empty list, but a folder that
  // cannot be listed is an error.
  absl::StatusOr<std::vector<int64_t>> Steps() const;

  // Renames a checkpoint to step-N.`reason`, so that it is neither loaded nor pruned. Returns the new path.
  absl::StatusOr<std::filesystem::path> SetAside(int64_t step, std::string_view reason) const;
  // Calls SetAside() for every checkpoint later than `step`.
  absl::Status SetAsideAfter(int64_t step, std::string_view reason) const;
  // Among the checkpoints up to step `last`, removes all but the newest `keep`.
  absl::Status Prune(int64_t last, int keep) const;
  // Cleans up after interrupted saves and removals: deletes partial folders, and restores a checkpoint that was moved
  // away for a replacement that never arrived.
  void Sweep() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_SERIES_H_
