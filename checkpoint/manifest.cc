#include "sluice/checkpoint/manifest.h"

#include "absl/crc/crc32c.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/json/json.h"
#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxManifestBytes = size_t{64} << 20;

std::string ChecksumOf(std::string_view text) { return absl::StrFormat("%08x", Crc32c(text)); }

absl::StatusOr<std::string> ReadChecked(const std::filesystem::path& folder) {
  SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(folder / kManifestFile));
  SLUICE_ASSIGN_OR_RETURN(const MappedFile checksum, MappedFile::Open(folder / kChecksumFile));
  const std::string path = folder / kManifestFile;
  if (file.bytes().size() > kMaxManifestBytes) return BadInput(path, ": larger than the limit of 64 MiB");
  if (absl::StripAsciiWhitespace(checksum.bytes()) != ChecksumOf(file.bytes()))
    return BadInput(path, ": does not match its checksum");
  return std::string(file.bytes());
}

}  // namespace

absl::Status AsDataLoss(const absl::Status& status) {
  return status.ok() || IsAccessError(status) ? status : absl::DataLossError(status.message());
}

uint32_t Crc32c(std::string_view bytes) { return static_cast<uint32_t>(absl::ComputeCrc32c(bytes)); }

std::string KeyOf(const proto::Manifest::Piece& piece) {
  return absl::StrCat(piece.tensor(), piece.slot().empty() ? "" : "#", piece.slot());
}

absl::Status WriteManifest(const std::filesystem::path& folder, const proto::Manifest& manifest) {
  google::protobuf::json::PrintOptions options;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  SLUICE_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(manifest, &text, options));
  text += "\n";
  if (text.size() > kMaxManifestBytes) return absl::OutOfRangeError("the manifest would be larger than 64 MiB");
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / kChecksumFile, ChecksumOf(text) + "\n"));
  return WriteFileAtomically(folder / kManifestFile, text);
}

absl::StatusOr<proto::Manifest> ReadManifest(const std::filesystem::path& folder) {
  const absl::StatusOr<std::string> text = ReadChecked(folder);
  if (!text.ok()) return AsDataLoss(text.status());
  const auto damaged = [&](std::string_view why) {
    return absl::DataLossError(absl::StrCat((folder / kManifestFile).string(), ": ", why.substr(0, 200)));
  };
  // Read the version on its own first, since the rest of a newer manifest may not parse.
  absl::StatusOr<Json> json = ParseJsonObject(*text);
  if (!json.ok()) return damaged(json.status().message());
  const Json& version = (*json)["version"];
  if (!version.is_number_integer() || version < 1) return damaged("has no version");
  if (version > kCheckpointVersion) {
    return BadInput(folder.string(), ": has format version ", version.dump(),
                    ", and this release of Sluice reads up to ", kCheckpointVersion, "; upgrade Sluice");
  }
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  proto::Manifest manifest;
  if (const absl::Status parsed = google::protobuf::json::JsonStringToMessage(*text, &manifest, options); !parsed.ok())
    return damaged(parsed.message());
  if (manifest.step() < 0 || manifest.optimizer().steps() < 0 || manifest.optimizer().updates() < 0)
    return damaged("has a negative step");
  for (const proto::Manifest::Piece& piece : manifest.pieces()) {
    if (!IsPlainName(piece.file())) return damaged(piece.file() + " is not the name of a file in its folder");
  }
  for (const proto::Manifest::File& file : manifest.files()) {
    if (!IsPlainName(file.name())) return damaged(file.name() + " is not the name of a file in its folder");
  }
  return manifest;
}

}  // namespace sluice
