#include "sluice/rpc/agree.h"

#include <string>
#include <vector>

#include "sluice/base/status.h"

namespace sluice {

absl::Status Agree(Session& session, const absl::Status& own) {
  SLUICE_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      session.AllGather(own.ok() ? "" : static_cast<char>(own.code()) + std::string(own.message())));
  session.Idle();
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].empty()) continue;
    return {static_cast<absl::StatusCode>(all[rank][0]),
            absl::StrCat(all[rank].substr(1), rank == 0 ? "" : absl::StrCat(", on rank ", rank))};
  }
  return absl::OkStatus();
}

}  // namespace sluice
