#include "sluice/checkpoint/memory/share.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/memory/piece_writer.h"

namespace sluice {
namespace {

// The bytes that are read and then checksummed, few enough that the second pass finds them in the cache.
constexpr int64_t kCacheBytes = 256 << 10;

}  // namespace

std::optional<ShareName> ShareName::Parse(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(text, '-');
  ShareName name;
  if (words.size() != 5 || !absl::SimpleAtoi(words[0], &name.serial) || !absl::SimpleAtoi(words[2], &name.step) ||
      !absl::SimpleAtoi(words[3], &name.ranks) || !absl::SimpleAtoi(words[4], &name.rank) || !IsPlainName(text))
    return std::nullopt;
  name.origin = words[1];
  return name;
}

std::string ShareName::ToString() const { return absl::StrCat(serial, "-", origin, "-", step, "-", ranks, "-", rank); }

absl::StatusOr<ShareWriter> ShareWriter::Open(const std::filesystem::path& path, const std::filesystem::path& spare) {
  ShareWriter writer;
  writer.path_ = path;
  std::error_code no_spare;
  rename(spare, writer.partial(), no_spare);
  SLUICE_ASSIGN_OR_RETURN(
      writer.file_, no_spare ? OutputFile::Create(writer.partial(), 0600) : OutputFile::Overwrite(writer.partial()));
  return writer;
}

absl::Status ShareWriter::Append(std::string_view bytes) {
  size_ += std::ssize(bytes);
  return file_.Append(bytes);
}

absl::Status ShareWriter::Fill(Snapshot snapshot) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<WrittenPiece> pieces, WritePieces(snapshot.pieces, partial()));
  proto::ShareIndex index;
  for (int i = 0; const auto& [end, crc32c] : pieces) {
    snapshot.manifest.mutable_pieces(i++)->set_crc32c(crc32c);
    index.add_ends(size_ = end);
  }
  SLUICE_ASSIGN_OR_RETURN(file_, OutputFile::Reopen(partial(), size_));
  index.set_manifest(snapshot.manifest.SerializeAsString());
  index.mutable_files()->insert(snapshot.files.begin(), snapshot.files.end());
  const std::string text = index.SerializeAsString();
  const int64_t length = std::ssize(text);
  return Append(text + std::string(reinterpret_cast<const char*>(&length), sizeof(length)));
}

absl::Status ShareWriter::Finish(const absl::Status& written) {
  std::error_code error;
  if (written.ok()) resize_file(partial(), size_, error);
  absl::Status status = error ? absl::ErrnoToStatus(error.value(), partial().string()) : written;
  if (status.ok()) status = Rename(partial(), path_);
  if (!status.ok()) remove(partial(), error);
  return status;
}

absl::StatusOr<proto::ShareIndex> VerifyShare(const std::filesystem::path& path) {
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  absl::Status damaged = absl::DataLossError(path.string() + " is damaged");
  int64_t length = 0;
  const int64_t end = file.version().size - int64_t{sizeof(length)};
  if (end < 0) return damaged;
  SLUICE_ASSIGN_OR_RETURN(std::string bytes, file.Read(end, sizeof(length)));
  std::memcpy(&length, bytes.data(), sizeof(length));
  if (length < 0 || length > end) return damaged;
  SLUICE_ASSIGN_OR_RETURN(bytes, file.Read(end - length, length));
  proto::ShareIndex index;
  proto::Manifest manifest;
  if (!index.ParseFromString(bytes) || !manifest.ParseFromString(index.manifest()) ||
      manifest.pieces_size() != index.ends_size())
    return damaged;
  int64_t place = 0;
  for (int i = 0; i < index.ends_size(); ++i) {
    if (index.ends(i) > end - length) return damaged;
    absl::crc32c_t checksum{0};
    for (; place < index.ends(i); place += std::ssize(bytes)) {
      SLUICE_ASSIGN_OR_RETURN(bytes, file.Read(place, std::min(kCacheBytes, index.ends(i) - place)));
      checksum = absl::ExtendCrc32c(checksum, bytes);
    }
    if (static_cast<uint32_t>(checksum) != manifest.pieces(i).crc32c()) return damaged;
  }
  return index;
}

}  // namespace sluice
