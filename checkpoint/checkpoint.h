// Reads a checkpoint, whatever parallel layout it was saved under.

#ifndef SLUICE_CHECKPOINT_CHECKPOINT_H_
#define SLUICE_CHECKPOINT_CHECKPOINT_H_

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/proto/checkpoint.pb.h"
#include "sluice/rpc/session.h"

namespace sluice {

// An open checkpoint folder. Corruption is reported as kDataLoss, with a message that names the file.
class Checkpoint {
 public:
  // Opens a checkpoint. Checks that the manifest matches the safetensors headers, and that the stored pieces cover
  // every tensor exactly once. Returns kInvalidArgument if `folder` does not exist.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);
  // Collective. Opens the checkpoint on all ranks, which divide the checksum verification among themselves. On an error
  // all ranks get the same status, and the session does not fail.
  static absl::StatusOr<Checkpoint> OpenVerified(Session& session, const std::filesystem::path& folder);

  // Fills `destination`, which is contiguous and on the CPU, with the manifest's piece at `index`. It may throw.
  using PieceReader =
      std::function<void(int index, const proto::Manifest::Piece& piece, const at::Tensor& destination)>;
  // Opens a checkpoint that is not in a folder, and whose `reader` does its own verifying. folder() gives `label`.
  static absl::StatusOr<Checkpoint> FromPieces(const std::string& label, proto::Manifest manifest,
                                               std::map<std::string, std::string> files, PieceReader reader);

  // Verifies the checksums of every `shares`-th piece, starting at index `share`. Share 0 also verifies the files of
  // ReadFiles(). Read() does not verify checksums.
  absl::Status Verify(int share = 0, int shares = 1) const;

  const std::filesystem::path& folder() const { return folder_; }
  const proto::Manifest& manifest() const { return manifest_; }
  // All parameters and buffers, in the model's order.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  // Returns null if the checkpoint has no such tensor, or no such `slot` for it. A slot names an optimizer state, such
  // as "exp_avg", and the empty slot is the tensor itself.
  const TensorInfo* Find(const std::string& name, const std::string& slot = "") const;
  // Returns the names of a tensor's optimizer states.
  std::vector<std::string> SlotsOf(const std::string& name) const;
  // Returns the full, unsharded tensor on the CPU. Find() must succeed for the same arguments.
  at::Tensor Read(const std::string& name, const std::string& slot = "") const;
  // Returns the extra files that were saved with the checkpoint, as a map from name to contents. Verifies their
  // checksums.
  absl::StatusOr<std::map<std::string, std::string>> ReadFiles() const;

 private:
  struct Stored {
    proto::Manifest::Tensor layout;
    TensorInfo info;
    // Indices into the manifest's pieces.
    std::vector<int> pieces;
  };

  absl::Status Index();
  absl::Status FindInShard(const proto::Manifest::Piece& piece, at::ScalarType dtype);
  absl::Status CheckCover(const std::string& name, Stored& stored) const;
  const SafetensorsFile::Entry& EntryOf(const proto::Manifest::Piece& piece) const;

  std::filesystem::path folder_;
  proto::Manifest manifest_;
  std::vector<TensorInfo> tensors_;
  // Keyed by tensor name and slot.
  std::map<std::pair<std::string, std::string>, Stored> stored_;
  std::map<std::string, SafetensorsFile> shards_;
  // Those of FromPieces().
  PieceReader reader_;
  std::map<std::string, std::string> files_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_CHECKPOINT_H_
