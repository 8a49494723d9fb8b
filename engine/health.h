// Decides when a generation has trained for long enough to start the count of restarts again.
#ifndef SLUICE_ENGINE_HEALTH_H_
#define SLUICE_ENGINE_HEALTH_H_

#include <cstdint>

#include "absl/time/time.h"
#include "sluice/base/clock.h"

namespace sluice {

// Construct it when the generation begins to train.
class Health {
 public:
  explicit Health(int64_t first_step) : first_step_(first_step) {}

  // Whether the generation is healthy, given that a snapshot or a checkpoint now holds the state at `step`.
  bool IsShownBy(int64_t step) const { return step - first_step_ >= kSteps && MonotonicNow() - began_ >= kTime; }

 private:
  static constexpr int64_t kSteps = 5;
  static constexpr absl::Duration kTime = absl::Seconds(10);

  int64_t first_step_;
  absl::Duration began_ = MonotonicNow();
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_HEALTH_H_
