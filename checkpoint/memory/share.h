// A share is one rank's part of a snapshot: a file of the bytes of its pieces, then a ShareIndex, then that index's
// length in 8 bytes. It gets its name only when it is complete. Shares do not outlive a job, so the format may change.
#ifndef SLUICE_CHECKPOINT_MEMORY_SHARE_H_
#define SLUICE_CHECKPOINT_MEMORY_SHARE_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/checkpoint/writer.h"
#include "sluice/proto/recovery.pb.h"

namespace sluice {

struct ShareName {
  static std::optional<ShareName> Parse(const std::string& text);
  std::string ToString() const;
  ShareName OfRank(int other) const { return {serial, origin, step, ranks, other}; }
  auto operator<=>(const ShareName&) const = default;

  // Counts the job's snapshots.
  int64_t serial = 0;
  // Identifies the session that took the snapshot, since a rank that was cut off may go on with the same count.
  std::string origin;
  int64_t step = 0;
  // The snapshot has a share for each of `ranks`.
  int ranks = 0;
  int rank = 0;
};

class ShareWriter {
 public:
  static constexpr char kPartialSuffix[] = ".partial";

  // Writes over the file at `spare` if there is one, since shared memory takes longer to allocate than to fill.
  static absl::StatusOr<ShareWriter> Open(const std::filesystem::path& path, const std::filesystem::path& spare);

  absl::Status Append(std::string_view bytes);
  // Writes a whole share: the pieces, which may be on any device, and the index. It may throw.
  absl::Status Fill(Snapshot snapshot);
  // Gives the file its name if `written` is OK, and otherwise removes it.
  absl::Status Finish(const absl::Status& written);

 private:
  std::filesystem::path partial() const { return path_.string() + kPartialSuffix; }

  std::filesystem::path path_;
  OutputFile file_;
  int64_t size_ = 0;
};

// Returns a share's index, after checking every piece against its checksum.
absl::StatusOr<proto::ShareIndex> VerifyShare(const std::filesystem::path& path);

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_SHARE_H_
