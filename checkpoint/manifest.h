// Reads and writes a checkpoint's manifest, which lists its tensors and files.

#ifndef SLUICE_CHECKPOINT_MANIFEST_H_
#define SLUICE_CHECKPOINT_MANIFEST_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/proto/checkpoint.pb.h"

namespace sluice {

inline constexpr int kCheckpointVersion = 1;
// Names inside a checkpoint folder.
inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kChecksumFile[] = "manifest.crc32c";
inline constexpr char kFilesFolder[] = "files";

// Converts an error from reading a checkpoint to kDataLoss. Permission and system errors (see IsAccessError()) are
// returned unchanged, since the file may be intact.
absl::Status AsDataLoss(const absl::Status& status);

uint32_t Crc32c(std::string_view bytes);

// Returns a piece's key in its safetensors file: NAME, or NAME#SLOT for optimizer state.
std::string KeyOf(const proto::Manifest::Piece& piece);

// Writes and syncs the manifest and its checksum file.
absl::Status WriteManifest(const std::filesystem::path& folder, const proto::Manifest& manifest);

// Reads and validates a manifest of at most 64 MiB. Returns kInvalidArgument for a newer format version or a permission
// or system error, and kDataLoss for anything else that is wrong. No file name in the result can point outside the
// checkpoint folder.
absl::StatusOr<proto::Manifest> ReadManifest(const std::filesystem::path& folder);

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MANIFEST_H_
