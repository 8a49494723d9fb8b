// Writes a checkpoint in the background, on all ranks at once.

#ifndef SLUICE_CHECKPOINT_WRITER_H_
#define SLUICE_CHECKPOINT_WRITER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "sluice/nn/master_weights.h"
#include "sluice/proto/checkpoint.pb.h"
#include "sluice/rpc/session.h"

namespace sluice {

// One rank's share of a checkpoint.
struct Snapshot {
  struct Piece {
    // Flat, and on any device.
    StoredWeight elements;
    // As it is written.
    at::ScalarType dtype;
  };

  // All ranks' are merged. Its pieces lack their file and checksum.
  proto::Manifest manifest;
  std::vector<Piece> pieces;
  // Only rank 0's are written.
  std::map<std::string, std::string> files;
};

// Marks a folder that is no checkpoint yet, or no longer, and may be removed when nothing is being written.
inline constexpr char kPartialMark[] = ".partial-";

// The ranks write into a folder of another name, and rank 0 gives it its own once all of it is on disk.
class CheckpointWriter {
 public:
  // Collective. Copies the pieces to host memory, which may throw, and starts. A checkpoint at `folder` is replaced.
  CheckpointWriter(Session& session, const std::filesystem::path& folder, Snapshot snapshot);

  // Whether Wait() would return at once.
  bool done() const;
  // A failure is the same on all ranks, leaves nothing behind and does not fail the session. It is kNotFound if the
  // ranks do not share the folder.
  absl::Status Wait();

 private:
  absl::Status Write();
  absl::Status Begin(const std::filesystem::path& partial) const;
  absl::StatusOr<std::string> WriteShard(const std::filesystem::path& partial);
  absl::Status Commit(const std::filesystem::path& partial, const std::vector<std::string>& shares) const;

  Session& session_;
  const std::filesystem::path folder_;
  Snapshot snapshot_;
  // The pieces' copies, which lie in `memory_`.
  std::vector<at::Tensor> copies_;
  std::shared_ptr<void> memory_;

  mutable absl::Mutex mutex_;
  // Whether its thread waits for other ranks, and not for the disk.
  bool conferring_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_WRITER_H_
