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
  // From the newest. A folder that does not exist has none, but one that cannot be listed is an error.
  absl::StatusOr<std::vector<int64_t>> Steps() const;

  // Renames one to step-N.`reason`, where it is neither used nor removed, and returns that.
  absl::StatusOr<std::filesystem::path> SetAside(int64_t step, std::string_view reason) const;
  absl::Status SetAsideAfter(int64_t step, std::string_view reason) const;
  // Of those up to `last`, removes all but the newest `keep`.
  absl::Status Prune(int64_t last, int keep) const;
  // Tidies what unfinished saves and removals have left.
  void Sweep() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_SERIES_H_
