// Reads a checkpoint, whatever layout wrote it.

#ifndef SLUICE_CHECKPOINT_CHECKPOINT_H_
#define SLUICE_CHECKPOINT_CHECKPOINT_H_

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/proto/checkpoint.pb.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Damage is kDataLoss, with a message that names the file.
class Checkpoint {
 public:
  // Checks that the manifest and the files' headers fit each other, and cover every tensor exactly.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);
  // Collective. Opens it on all ranks, which share the checking of its contents. They get the same failure, and the job
  // goes on.
  static absl::StatusOr<Checkpoint> OpenVerified(Session& session, const std::filesystem::path& folder);

  // Compares that share of its contents with their checksums. Read() does not.
  absl::Status Verify(int share = 0, int shares = 1) const;

  const std::filesystem::path& folder() const { return folder_; }
  const proto::Manifest& manifest() const { return manifest_; }
  // In the model's order.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  // Null if it has no such tensor, or not that slot of it.
  const TensorInfo* Find(const std::string& name, const std::string& slot = "") const;
  // The whole of one that Find() finds, on the CPU.
  at::Tensor Read(const std::string& name, const std::string& slot = "") const;
  // What was saved with it, by name.
  absl::StatusOr<std::map<std::string, std::string>> ReadFiles() const;

 private:
  struct Stored {
    // In `tensors_`.
    int tensor = 0;
    // In the manifest.
    std::vector<int> pieces;
  };

  absl::Status Index();
  absl::Status CheckCover(const std::string& name, Stored& stored) const;
  const SafetensorsFile::Entry& EntryOf(const proto::Manifest::Piece& piece) const;

  std::filesystem::path folder_;
  proto::Manifest manifest_;
  std::vector<TensorInfo> tensors_;
  // By name and slot.
  std::map<std::pair<std::string, std::string>, Stored> stored_;
  std::map<std::string, SafetensorsFile> shards_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_CHECKPOINT_H_
