#include "sluice/checkpoint/series.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <string>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/writer.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr char kPrefix[] = "step-";

}  // namespace

fs::path CheckpointSeries::PathOf(int64_t step) const { return folder_ / absl::StrCat(kPrefix, step); }

absl::StatusOr<std::vector<int64_t>> CheckpointSeries::Steps() const {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder_));
  std::vector<int64_t> steps;
  for (const std::string& name : names) {
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(name, kPrefix), &step) && step >= 0 && PathOf(step).filename() == name)
      steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

absl::StatusOr<fs::path> CheckpointSeries::SetAside(int64_t step, std::string_view reason) const {
  const std::string name = absl::StrCat(PathOf(step).string(), ".", reason);
  fs::path aside = name;
  std::error_code ignored;
  for (int number = 2; exists(aside, ignored); ++number) aside = absl::StrCat(name, "-", number);
  SLUICE_RETURN_IF_ERROR(Rename(PathOf(step), aside));
  return aside;
}

absl::Status CheckpointSeries::SetAsideAfter(int64_t step, std::string_view reason) const {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, Steps());
  for (const int64_t other : steps) {
    if (other > step) SLUICE_RETURN_IF_ERROR(SetAside(other, reason).status());
  }
  return absl::OkStatus();
}

absl::Status CheckpointSeries::Prune(int64_t last, int keep) const {
  SLUICE_ASSIGN_OR_RETURN(std::vector<int64_t> steps, Steps());
  std::erase_if(steps, [&](int64_t step) { return step > last; });
  for (const int64_t step : steps | std::views::drop(keep)) {
    // Rename before deleting, so that a half-deleted folder is never taken for a checkpoint.
    const fs::path doomed = absl::StrCat(PathOf(step).string(), kPartialMark, "old");
    SLUICE_RETURN_IF_ERROR(Rename(PathOf(step), doomed));
    std::error_code ignored;
    remove_all(doomed, ignored);
  }
  return absl::OkStatus();
}

void CheckpointSeries::Sweep() const {
  std::error_code ignored;
  for (const std::string& name : ListFolder(folder_).value_or(std::vector<std::string>())) {
    if (!name.starts_with(kPrefix)) continue;
    if (absl::StrContains(name, kPartialMark)) remove_all(folder_ / name, ignored);
    std::string_view own = name;
    if (!absl::ConsumeSuffix(&own, kReplacedMark)) continue;
    // An interrupted Exchange() moved this checkpoint away. It is restored, unless its replacement had arrived.
    std::error_code failed;
    rename(folder_ / name, folder_ / own, failed);
    if (failed && exists(folder_ / own, ignored)) remove_all(folder_ / name, ignored);
  }
}

}  // namespace sluice
