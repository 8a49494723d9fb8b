// Enforces max_outstanding, the cap on a stage's in-flight microbatches, while a schedule runs.

#ifndef SLUICE_ENGINE_EXECUTION_LIMITER_H_
#define SLUICE_ENGINE_EXECUTION_LIMITER_H_

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace sluice {

// Counts the microbatches outstanding at each of a rank's stages. A compiled schedule already keeps to the cap, so this
// is the second line of defence, and the source of the reported peak.
class Limiter {
 public:
  explicit Limiter(std::optional<int> cap) : cap_(cap) {}

  absl::Status Acquire(int stage) {
    int& count = outstanding_[stage];
    if (count == cap_)
      return absl::InternalError(absl::StrCat("stage ", stage, " would pass max_outstanding of ", count));
    peak_ = std::max(peak_, ++count);
    return absl::OkStatus();
  }

  void Release(int stage) { --outstanding_[stage]; }

  // Returns the number of outstanding microbatches over all of the rank's stages.
  int total() const {
    int sum = 0;
    for (const auto& [stage, count] : outstanding_) sum += count;
    return sum;
  }

  // Returns the most microbatches that were outstanding at any one stage since the last call.
  int TakePeak() { return std::exchange(peak_, 0); }

 private:
  const std::optional<int> cap_;
  std::map<int, int> outstanding_;
  int peak_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_LIMITER_H_
