// Copies a snapshot's pieces into a file in shared memory, on several threads, since training stands still meanwhile.
#ifndef SLUICE_CHECKPOINT_MEMORY_PIECE_WRITER_H_
#define SLUICE_CHECKPOINT_MEMORY_PIECE_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/writer.h"

namespace sluice {

struct WrittenPiece {
  // The offset in the file just after the piece.
  int64_t end = 0;
  uint32_t crc32c = 0;
};

// Writes the pieces end to end, over the start of the existing file at `path`, which must have no holes. The device
// must have finished with them. It may throw.
absl::StatusOr<std::vector<WrittenPiece>> WritePieces(std::span<const Snapshot::Piece> pieces,
                                                      const std::filesystem::path& path);

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_PIECE_WRITER_H_
