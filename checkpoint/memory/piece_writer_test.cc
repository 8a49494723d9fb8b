#include "sluice/checkpoint/memory/piece_writer.h"

#include <string>

#include "ATen/Parallel.h"
#include "ATen/ops/arange.h"
#include "gtest/gtest.h"
#include "sluice/base/file.h"
#include "sluice/checkpoint/manifest.h"

namespace sluice {
namespace {

TEST(PieceWriterTest, AnyNumberOfThreadsWritesTheSameBytesOverAnyOldFile) {
  const std::filesystem::path path = std::filesystem::path(testing::TempDir()) / "share";
  // An odd length misaligns the pieces after it. The long ones have several chunks, and the last is converted.
  const std::vector<Snapshot::Piece> pieces = {{{at::arange(3, at::kBFloat16)}, at::kBFloat16},
                                               {{at::arange(0, at::kFloat)}, at::kFloat},
                                               {{at::arange(2'500'001, at::kFloat)}, at::kFloat},
                                               {{at::arange(3'000'001, at::kInt)}, at::kFloat}};
  for (const auto& [threads, old_bytes] : {std::pair(1, 0), std::pair(3, 5000), std::pair(12, 30'000'000)}) {
    at::set_num_threads(threads);
    ASSERT_TRUE(WriteFileAtomically(path, std::string(old_bytes, 'x')).ok());
    const std::vector<WrittenPiece> written = WritePieces(pieces, path).value();
    const std::string file = ReadFile(path, 1 << 30).value();
    ASSERT_EQ(written.size(), pieces.size());
    int64_t start = 0;
    for (size_t i = 0; i < pieces.size(); start = written[i++].end) {
      const at::Tensor plain = pieces[i].elements.value.to(pieces[i].dtype);
      const std::string_view expected(static_cast<const char*>(plain.const_data_ptr()), plain.nbytes());
      EXPECT_TRUE(file.substr(start, written[i].end - start) == expected) << i;
      EXPECT_EQ(written[i].crc32c, Crc32c(expected)) << i;
    }
  }
}

}  // namespace
}  // namespace sluice
