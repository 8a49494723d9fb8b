#include "sluice/engine/saver.h"

#include <utility>

#include "sluice/base/status.h"

namespace sluice {

absl::Status Saver::Start(const std::filesystem::path& folder, Snapshot snapshot, double spare_bytes) {
  session().Work("the copying of its state for a checkpoint");
  const bool copies = static_cast<double>(snapshot.Bytes()) <= spare_bytes;
  writer_ = std::make_unique<CheckpointWriter>(session(), folder, std::move(snapshot), copies);
  if (!copies) writer_->Wait().IgnoreError();
  return absl::OkStatus();
}

absl::Status Saver::Finish() {
  if (writer_ == nullptr) return session().status();
  absl::Status status = writer_->Wait();
  // After a failure of the job, the writer's thread may be stuck on the disk, and destroying the writer would block.
  if (writer_->done()) writer_.reset();
  session().Idle();
  return status;
}

}  // namespace sluice
