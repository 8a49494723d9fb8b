// Error handling. kInvalidArgument always means that the user's config, files or arguments are at fault (exit code 2).
#ifndef SLUICE_BASE_STATUS_H_
#define SLUICE_BASE_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define SLUICE_RETURN_IF_ERROR(...)                                                              \
  do {                                                                                           \
    if (::absl::Status sluice_status = (__VA_ARGS__); !sluice_status.ok()) return sluice_status; \
  } while (false)

#define SLUICE_ASSIGN_OR_RETURN(target, ...) \
  SLUICE_ASSIGN_OR_RETURN_VIA(SLUICE_CONCAT(sluice_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define SLUICE_ASSIGN_OR_RETURN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                           \
  if (!result.ok()) return result.status();              \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define SLUICE_CONCAT(a, b) SLUICE_CONCAT_EXPANDED(a, b)
#define SLUICE_CONCAT_EXPANDED(a, b) a##b

namespace sluice {

// Returns kInvalidArgument with the concatenated message. Comments call this status "bad input".
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Puts `context` and a colon before a failure's message.
inline absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

}  // namespace sluice

#endif  // SLUICE_BASE_STATUS_H_
