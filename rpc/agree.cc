#include "sluice/rpc/agree.h"

#include <string>
#include <vector>

#include "sluice/base/status.h"

namespace sluice {

absl::Status AllReduceStatus(Session& session, const absl::Status& own) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          session.AllGather(PackResult(own.ok() ? absl::StatusOr<std::string>("") : own)));
  session.Idle();
  for (int rank = 0; rank < std::ssize(all); ++rank) SLUICE_RETURN_IF_ERROR(UnpackResult(all[rank], rank).status());
  return absl::OkStatus();
}

absl::StatusOr<std::string> BroadcastFromRankZero(Session& session, const absl::StatusOr<std::string>& own) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          session.AllGather(session.rank() == 0 ? PackResult(own) : ""));
  return UnpackResult(all[0], 0);
}

std::string PackResult(const absl::StatusOr<std::string>& result) {
  return static_cast<char>(result.status().code()) + (result.ok() ? *result : std::string(result.status().message()));
}

absl::StatusOr<std::string> UnpackResult(const std::string& bytes, int sender) {
  if (bytes.empty())
    return absl::FailedPreconditionError(
        "the ranks are out of step; all ranks must make the same calls in the same order");
  if (bytes[0] == 0) return bytes.substr(1);
  return absl::Status(static_cast<absl::StatusCode>(bytes[0]),
                      absl::StrCat(bytes.substr(1), sender == 0 ? "" : absl::StrCat(", on rank ", sender)));
}

}  // namespace sluice
