// Saves a pipeline's checkpoints, one at a time, in the foreground or the background.

#ifndef SLUICE_ENGINE_SAVER_H_
#define SLUICE_ENGINE_SAVER_H_

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/writer.h"
#include "sluice/comm/sharding/mesh_groups.h"

namespace sluice {

// All calls but saving() are collective.
class Saver {
 public:
  // `groups` must outlive this object.
  explicit Saver(const MeshGroups& groups) : groups_(groups) {}

  // Starts to write `snapshot`, whose device must be idle. If it fits `spare_bytes`, it is copied and written in the
  // background. Otherwise it is written before the call returns. An error is a failure of the job, and Finish() reports
  // those of the writing.
  absl::Status Start(const std::filesystem::path& folder, Snapshot snapshot, double spare_bytes);
  absl::Status Finish();
  bool saving() const { return writer_ != nullptr && !writer_->done(); }

 private:
  Session& session() const { return groups_.world->communicator().session(); }

  const MeshGroups& groups_;
  std::unique_ptr<CheckpointWriter> writer_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_SAVER_H_
