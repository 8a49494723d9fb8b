// The statuses of a job that has ended before it was finished, and that is not simply a failure.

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

// Marks a refusal of the job's layout, which more ranks might cure.
inline constexpr char kLayoutMark[] = "sluice/layout";

inline absl::Status LayoutRefusal(absl::Status status) {
  if (absl::IsInvalidArgument(status)) status.SetPayload(kLayoutMark, absl::Cord());
  return status;
}

inline bool NeedsMoreRanks(const absl::Status& status) {
  return status.GetPayload(kLayoutMark).has_value() || absl::IsResourceExhausted(status);
}

// The status of a generation that has ended cleanly, so that the next can take in more workers.
inline absl::Status Regrouping() { return absl::CancelledError("sluice/regrouping"); }
inline bool IsRegrouping(const absl::Status& status) { return status == Regrouping(); }

}  // namespace sluice

#endif  // SLUICE_TRAINER_STOPPED_H_
