// The token cache: text and examples are tokenised once into a file, which is then memory-mapped.

#ifndef SLUICE_DATA_TOKEN_CACHE_H_
#define SLUICE_DATA_TOKEN_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/data/corpus.h"

namespace sluice {

class TokenCache {
 public:
  // One example: where it ends in numbers(), and where it came from.
  struct Entry {
    int64_t end;
    RecordPlace place;
    int32_t file;
    // The position of the example's first token that counts towards the loss.
    int32_t first_trained;
  };

  struct Summary {
    // A hash of Sluice's version and of the input files' formats, sizes and times, which shows whether the cache is
    // stale.
    uint64_t stamp;
    int64_t numbers;
    int64_t examples;
    // The number of records that were left out for having nothing to train on.
    int64_t empty;
    int64_t longest;
    // The largest token id, and where it first occurs.
    int64_t largest;
    int64_t largest_file;
    RecordPlace largest_place;
    // The size of the JSON before this summary, which holds the Remarks.
    int64_t remarks_bytes;
    // The CRC-32C of numbers() and of each example's length.
    uint64_t checksum;
  };

  struct Remarks {
    // Warnings, each with the place where its cause first occurs.
    std::vector<std::string> notes;
    bool has_chats = false;
    // The tokens with which the assistant stops in those chats.
    std::set<int32_t> stops;
    // The day that the chat template took for today, if it asked.
    std::string date;
    bool changed_since_0_1 = false;
  };

  // Opens the corpus's cache in `folder`, or builds it there. If several processes call this at once, one builds the
  // cache and the others wait. The cache is rebuilt if an input file's size or time has changed.
  static absl::StatusOr<TokenCache> Open(const Corpus& corpus, const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  const MappedFile& file() const { return file_; }
  const Summary& summary() const { return summary_; }
  const Remarks& remarks() const { return remarks_; }
  // The int32 values at the start of the file: all tokens of a stream, or for each example its ids and then its labels.
  std::span<const int32_t> numbers() const;
  std::span<const Entry> entries() const;

 private:
  static absl::StatusOr<TokenCache> Read(const std::filesystem::path& path, uint64_t stamp, absl::CivilDay date);

  std::filesystem::path path_;
  MappedFile file_;
  Summary summary_ = {};
  Remarks remarks_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_TOKEN_CACHE_H_
