#include "sluice/checkpoint/memory/piece_writer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <string_view>
#include <system_error>

#include "ATen/Parallel.h"
#include "ATen/ops/empty.h"
#include "absl/cleanup/cleanup.h"
#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "sluice/nn/backend/parallel_for.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

// The bytes that a thread takes at a time, from a device or from host memory.
constexpr int64_t kChunkBytes = 4 << 20;
// More threads would only compete for the memory's bandwidth.
constexpr int kMostThreads = 8;

struct Chunk {
  bool IsPlain() const { return elements.value.is_cpu() && elements.value.scalar_type() == dtype; }

  size_t piece = 0;
  StoredWeight elements;
  at::ScalarType dtype;
  int64_t offset = 0;
  size_t bytes = 0;
  absl::crc32c_t checksum{0};
};

absl::Status WriteError(const std::filesystem::path& path) {
  return absl::InternalError(
      absl::StrCat("cannot write ", path.string(), ": ", std::generic_category().message(errno)));
}

// Writes through a mapping, because the kernel lets only one thread at a time write() to a file.
bool WriteAt(int file, int64_t offset, std::string_view bytes) {
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* window =
      mmap(nullptr, lead + bytes.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, offset - lead);
  if (window == MAP_FAILED) return false;
  std::ranges::copy(bytes, static_cast<char*>(window) + lead);
  return munmap(window, lead + bytes.size()) == 0;
}

}  // namespace

absl::StatusOr<std::vector<WrittenPiece>> WritePieces(std::span<const Snapshot::Piece> pieces,
                                                      const std::filesystem::path& path) {
  std::vector<WrittenPiece> written;
  std::vector<Chunk> chunks;
  int64_t size = 0;
  for (const auto& [elements, dtype] : pieces) {
    const auto element_bytes = static_cast<int64_t>(c10::elementSize(dtype));
    for (int64_t first = 0; first < elements.value.numel(); first += kChunkBytes / element_bytes) {
      const StoredWeight part = elements.Slice(first, first + kChunkBytes / element_bytes);
      const int64_t bytes = part.value.numel() * element_bytes;
      chunks.push_back({written.size(), part, dtype, size, static_cast<size_t>(bytes)});
      size += bytes;
    }
    written.push_back({.end = size});
  }

  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return WriteError(path);
  const absl::Cleanup close_file = [file] { close(file); };
  // Without this, a full file system would show as SIGBUS.
  const int64_t held = lseek(file, 0, SEEK_END);
  if (held < size && TEMP_FAILURE_RETRY(fallocate(file, 0, held, size - held)) != 0) return WriteError(path);

  const int threads = std::min(kMostThreads, at::get_num_threads());
  const bool from_device = std::ranges::any_of(chunks, [](const Chunk& each) { return !each.elements.value.is_cpu(); });
  const at::Tensor staging = at::empty({threads, std::ranges::all_of(chunks, &Chunk::IsPlain) ? 0 : kChunkBytes},
                                       at::dtype(at::kByte).pinned_memory(from_device));
  std::atomic<size_t> next = 0;
  ParallelFor(threads, 1, [&](int64_t thread, int64_t /*end*/) {
    for (size_t i = next++; i < chunks.size(); i = next++) {
      Chunk& chunk = chunks[i];
      at::Tensor plain = chunk.elements.value;
      if (!chunk.IsPlain())
        chunk.elements.CopyTo(plain = staging[thread].view(chunk.dtype).narrow(0, 0, plain.numel()));
      const std::string_view bytes(static_cast<const char*>(plain.const_data_ptr()), chunk.bytes);
      chunk.checksum = absl::ComputeCrc32c(bytes);
      if (!WriteAt(file, chunk.offset, bytes)) throw StatusException(WriteError(path));
    }
  });
  for (const Chunk& chunk : chunks) {
    uint32_t& checksum = written[chunk.piece].crc32c;
    checksum = static_cast<uint32_t>(absl::ConcatCrc32c(absl::crc32c_t{checksum}, chunk.checksum, chunk.bytes));
  }
  return written;
}

}  // namespace sluice
