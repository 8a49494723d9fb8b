// The status of a job that was asked to stop, and stopped cleanly before it was finished.

#ifndef SLUICE_TRAINER_STOPPED_H_
#define SLUICE_TRAINER_STOPPED_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace sluice {

// The payload key that marks such a status, so that a kCancelled error from a layer or a library is not taken for one.
inline constexpr char kStoppedMark[] = "sluice/stopped";

inline absl::Status Stopped(std::string_view message) {
  absl::Status status = absl::CancelledError(message);
  status.SetPayload(kStoppedMark, absl::Cord());
  return status;
}

inline bool IsStopped(const absl::Status& status) { return status.GetPayload(kStoppedMark).has_value(); }

// The status of a generation that has ended cleanly, so that the next can take in more workers.
inline absl::Status Regrouping() { return absl::CancelledError("sluice/regrouping"); }
inline bool IsRegrouping(const absl::Status& status) { return status == Regrouping(); }

}  // namespace sluice

#endif  // SLUICE_TRAINER_STOPPED_H_
