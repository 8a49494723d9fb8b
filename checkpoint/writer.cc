#include "sluice/checkpoint/writer.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <system_error>
#include <utility>

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "absl/strings/ascii.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/rpc/agree.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr size_t kAlignment = 64;

size_t Padded(const Snapshot::Piece& piece) {
  return (piece.elements.value.numel() * c10::elementSize(piece.dtype) / kAlignment + 1) * kAlignment;
}

std::string ShardName(int rank) { return absl::StrCat("rank-", rank, ".safetensors"); }

}  // namespace

size_t Snapshot::Bytes() const {
  size_t bytes = kAlignment;
  for (const Piece& piece : pieces) bytes += Padded(piece);
  return bytes;
}

CheckpointWriter::CheckpointWriter(Session& session, const fs::path& folder, Snapshot snapshot, bool copies_first)
    : session_(session),
      folder_(folder.has_filename() ? folder : folder.parent_path()),
      snapshot_(std::move(snapshot)) {
  if (copies_first) {
    // Allocate one block that returns to the system when freed. The tensor allocator would keep the memory.
    memory_.reset(std::aligned_alloc(kAlignment, snapshot_.Bytes()), std::free);
    if (memory_ == nullptr) throw std::bad_alloc();
    AskForHugePages(memory_.get(), snapshot_.Bytes());
    for (auto* next = static_cast<char*>(memory_.get()); Snapshot::Piece& piece : snapshot_.pieces) {
      const at::Tensor copy = at::from_blob(next, piece.elements.value.sizes(), piece.dtype);
      piece.elements.CopyTo(copy);
      piece.elements = {copy};
      next += Padded(piece);
    }
  }
  thread_ = std::jthread([this] {
    absl::Status status = Write();
    const absl::MutexLock lock(mutex_);
    outcome_ = std::move(status);
  });
}

bool CheckpointWriter::done() const {
  const absl::MutexLock lock(mutex_);
  return outcome_.has_value();
}

absl::Status CheckpointWriter::Wait() {
  const std::string what = "the writing of " + folder_.string();
  for (std::optional<bool> declared;;) {
    SLUICE_RETURN_IF_ERROR(session_.status());
    const absl::MutexLock lock(mutex_);
    if (outcome_) return *outcome_;
    // Report waiting for peers and writing to disk as different activities, so that a timeout names the rank whose disk
    // hangs.
    if (std::exchange(declared, conferring_) != conferring_) conferring_ ? session_.Await(what) : session_.Work(what);
    const auto over = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return outcome_.has_value(); };
    mutex_.AwaitWithTimeout(absl::Condition(&over), absl::Milliseconds(50));
  }
}

absl::Status CheckpointWriter::Write() {
  const bool leads = session_.rank() == 0;
  const auto confer = [this](const absl::StatusOr<std::string>& own) {
    const auto set = [this](bool conferring) {
      const absl::MutexLock lock(mutex_);
      conferring_ = conferring;
    };
    set(true);
    absl::StatusOr<std::vector<std::string>> heard = session_.Confer(PackResult(own));
    set(false);
    return heard;
  };
  const auto announce = [&](const absl::StatusOr<std::string>& leaders) -> absl::StatusOr<std::string> {
    SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> heard, confer(leaders));
    return UnpackResult(heard[0], 0);
  };

  // Each save uses a random temporary name, so that a straggler cannot write into a later save's folder.
  fs::path partial = folder_.string() + kPartialMark + NewToken().substr(0, 8);
  // Removes the temporary folder. After a commit, that folder holds the checkpoint that was replaced, if any.
  const auto discard = [&] {
    if (std::error_code ignored; leads) remove_all(partial, ignored);
  };
  absl::Status status = [&]() -> absl::Status {
    const absl::Status begun = leads ? Begin(partial) : absl::OkStatus();
    SLUICE_ASSIGN_OR_RETURN(const std::string name,
                            announce(begun.ok() ? absl::StatusOr<std::string>(partial.filename()) : begun));
    partial.replace_filename(name);
    const absl::StatusOr<std::string> share = CatchExceptions([&] { return WriteShard(partial); });
    snapshot_.pieces.clear();
    memory_.reset();
    SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> shares, confer(share));
    const absl::Status committed = leads ? Commit(partial, shares) : absl::OkStatus();
    discard();
    return announce(committed.ok() ? absl::StatusOr<std::string>("") : committed).status();
  }();
  if (!status.ok()) discard();
  return status;
}

absl::Status CheckpointWriter::Begin(const fs::path& partial) const {
  std::error_code error;
  if (exists(folder_, error) && !exists(folder_ / kChecksumFile, error) &&
      !(is_directory(folder_, error) && is_empty(folder_, error)))
    return BadInput(folder_.string(), ": exists, and is not a checkpoint");
  for (const auto& [name, contents] : snapshot_.files) {
    if (!IsPlainName(name) || !std::ranges::all_of(name, absl::ascii_isprint))
      return BadInput("\"", name, "\" is not a plain ASCII name for a file");
  }
  create_directories(partial / kFilesFolder, error);
  return error ? absl::InternalError(absl::StrCat("cannot write ", folder_.string(), ": ", error.message()))
               : absl::OkStatus();
}

// Writes this rank's safetensors file, and returns this rank's manifest entries, serialized.
absl::StatusOr<std::string> CheckpointWriter::WriteShard(const fs::path& partial) {
  proto::Manifest& manifest = snapshot_.manifest;
  const std::string file = ShardName(session_.rank());
  std::vector<TensorInfo> tensors;
  tensors.reserve(snapshot_.pieces.size());
  for (int i = 0; const Snapshot::Piece& piece : snapshot_.pieces)
    tensors.push_back({KeyOf(manifest.pieces(i++)), piece.dtype, piece.elements.value.sizes().vec()});
  if (tensors.empty()) return manifest.SerializeAsString();
  absl::Status written =
      WriteSafetensors(partial / file, tensors, [&](const TensorInfo& info) -> absl::StatusOr<at::Tensor> {
        SLUICE_RETURN_IF_ERROR(session_.status());
        const auto index = static_cast<int>(&info - tensors.data());
        const StoredWeight& stored = snapshot_.pieces[index].elements;
        at::Tensor piece = stored.value;
        if (!piece.is_cpu() || piece.scalar_type() != info.dtype)
          stored.CopyTo(piece = at::empty(info.shape, info.dtype));
        manifest.mutable_pieces(index)->set_file(file);
        manifest.mutable_pieces(index)->set_crc32c(
            Crc32c({static_cast<const char*>(piece.const_data_ptr()), piece.nbytes()}));
        return piece;
      });
  if (written.ok()) return manifest.SerializeAsString();
  if (std::error_code ignored; exists(partial, ignored)) return written;
  return absl::NotFoundError(absl::StrCat("checkpoints need a folder that all ranks share, but ", folder_.string(),
                                          " does not show rank 0's files"));
}

absl::Status CheckpointWriter::Commit(const fs::path& partial, const std::vector<std::string>& shares) const {
  proto::Manifest manifest;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    SLUICE_ASSIGN_OR_RETURN(const std::string share, UnpackResult(shares[rank], rank));
    if (!manifest.MergeFromString(share)) return BadInput("a parameter's name is not UTF-8");
  }
  manifest.set_version(kCheckpointVersion);
  SLUICE_RETURN_IF_ERROR(WriteFolder(partial / kFilesFolder, snapshot_.files));
  for (const auto& [name, contents] : snapshot_.files) {
    proto::Manifest::File& listed = *manifest.add_files();
    listed.set_name(name);
    listed.set_crc32c(Crc32c(contents));
  }
  SLUICE_RETURN_IF_ERROR(WriteManifest(partial, manifest));
  std::error_code ignored;
  return exists(folder_, ignored) ? Exchange(partial, folder_) : Rename(partial, folder_);
}

}  // namespace sluice
