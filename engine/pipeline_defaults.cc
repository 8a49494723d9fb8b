// The methods of Pipeline that every implementation inherits.
#include "sluice/base/status.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/writer.h"
#include "sluice/engine/pipeline.h"
#include "sluice/rpc/agree.h"

namespace sluice {

absl::StatusOr<Snapshot> Pipeline::Share(bool /*without_frozen*/) {
  return absl::UnimplementedError("this pipeline cannot take snapshots");
}

absl::StatusOr<Files> Pipeline::Load(const std::filesystem::path& folder, const LoadOptions& options) {
  SLUICE_RETURN_IF_ERROR(FinishSave());
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::OpenVerified(session(), folder));
  absl::StatusOr<Files> files = checkpoint.ReadFiles();
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session(), files.status()));
  SLUICE_RETURN_IF_ERROR(Restore(checkpoint, options));
  return files;
}

}  // namespace sluice
