// The token cache: text and JSONL files are tokenised once into a file, which is then memory-mapped.

#ifndef SLUICE_DATA_TOKEN_CACHE_H_
#define SLUICE_DATA_TOKEN_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/data/data_files.h"

namespace sluice {

struct Corpus {
  enum class Kind : uint8_t {
    kText,
    // JSONL, where each line is a separate example.
    kExamples,
    // JSONL, with all lines packed into one stream of tokens.
    kPacked,
  };

  Kind kind = Kind::kText;
  std::vector<DataFile> files;
  // The arguments of ChatTokenizer::Open(): the tokenizer's folder, and a file that replaces its chat template.
  std::filesystem::path tokenizer;
  std::filesystem::path chat_template;
};

class TokenCache {
 public:
  // One example: where it ends in numbers(), and the line and file that it came from.
  struct Record {
    int64_t end;
    int64_t line;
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
    // The number of lines that were left out for having nothing to train on.
    int64_t empty;
    int64_t longest;
    // The largest token id, and the file and line where it first occurs. The line is 0 for plain text.
    int64_t largest;
    int64_t largest_file;
    int64_t largest_line;
  };

  // Opens the corpus's cache in `folder`, or builds it there, showing progress on a terminal. If several processes call
  // this at once, one builds the cache and the others wait. The cache is rebuilt if an input file's size or time has
  // changed.
  static absl::StatusOr<TokenCache> Open(const Corpus& corpus, const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  const MappedFile& file() const { return file_; }
  const Summary& summary() const { return summary_; }
  // The int32 values at the start of the file: all tokens of a stream, or for each example its ids and then its labels.
  std::span<const int32_t> numbers() const;
  std::span<const Record> records() const;

 private:
  static absl::StatusOr<TokenCache> Read(const std::filesystem::path& path, uint64_t stamp);

  std::filesystem::path path_;
  MappedFile file_;
  Summary summary_ = {};
};

}  // namespace sluice

#endif  // SLUICE_DATA_TOKEN_CACHE_H_
