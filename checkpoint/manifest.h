// The list of what a checkpoint holds.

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
// Within a checkpoint.
inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kChecksumFile[] = "manifest.crc32c";
inline constexpr char kFilesFolder[] = "files";

// For a failure to read part of a checkpoint. It becomes kDataLoss, unless the file may be sound and only out of reach.
absl::Status AsDamage(const absl::Status& status);

uint32_t Crc32c(std::string_view bytes);

// A piece's name in its safetensors file.
std::string KeyOf(const proto::Manifest::Piece& piece);

// Writes and syncs it, and its checksum beside it.
absl::Status WriteManifest(const std::filesystem::path& folder, const proto::Manifest& manifest);

// Of at most 64 MiB. One from a later release is bad input, and anything else that is wrong is kDataLoss. No name in it
// reaches outside its folder.
absl::StatusOr<proto::Manifest> ReadManifest(const std::filesystem::path& folder);

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MANIFEST_H_
