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

// The state that one rank contributes to a checkpoint.
struct Snapshot {
  struct Piece {
    // The flattened elements, on any device.
    StoredWeight elements;
    // The dtype that is written to the file.
    at::ScalarType dtype;
  };

  // The host memory that a copy of all pieces takes.
  size_t Bytes() const;

  // This rank's manifest entries, which rank 0 merges with those of the other ranks. The writer fills in each piece's
  // file and checksum.
  proto::Manifest manifest;
  // The data of `manifest.pieces`, in the same order.
  std::vector<Piece> pieces;
  // Extra files to save, as a map from name to contents. Only rank 0's files are written.
  std::map<std::string, std::string> files;
};

// Appears in the name of a folder that is still being written or is being deleted. Such a folder may be removed when no
// save is in progress.
inline constexpr char kPartialMark[] = ".partial-";

// One asynchronous save. The ranks write into a temporary folder, which rank 0 renames once everything is on disk.
class CheckpointWriter {
 public:
  // Collective. Starts the writer thread. An existing checkpoint at `folder` is replaced. With `copies_first`, the
  // pieces are copied to host memory here, which may throw. Otherwise each is copied when its turn comes, and none may
  // change until Wait() has returned.
  CheckpointWriter(Session& session, const std::filesystem::path& folder, Snapshot snapshot, bool copies_first = true);

  // Whether Wait() would return at once.
  bool done() const;
  // Blocks until the checkpoint is committed or the save has failed. A failed save gives the same error on all ranks,
  // leaves no files behind and does not fail the session. The error is kNotFound if the ranks do not share the folder.
  absl::Status Wait();

 private:
  absl::Status Write();
  absl::Status Begin(const std::filesystem::path& partial) const;
  absl::StatusOr<std::string> WriteShard(const std::filesystem::path& partial);
  absl::Status Commit(const std::filesystem::path& partial, const std::vector<std::string>& shares) const;

  Session& session_;
  const std::filesystem::path folder_;
  Snapshot snapshot_;
  // Backs the pieces, if they were copied first.
  std::shared_ptr<void> memory_;

  mutable absl::Mutex mutex_;
  // Whether the writer thread is waiting for other ranks, rather than for the disk.
  bool conferring_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_WRITER_H_
