// Text and JSONL files, tokenised once into a file that is then read in place.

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
    // JSONL, with each line apart.
    kExamples,
    // JSONL, with the lines joined as text is.
    kPacked,
  };

  Kind kind = Kind::kText;
  std::vector<DataFile> files;
  // As for ChatTokenizer::Open().
  std::filesystem::path tokenizer;
  std::filesystem::path chat_template;
};

class TokenCache {
 public:
  // Where an example came from, and where it ends in numbers().
  struct Record {
    int64_t end;
    int64_t line;
    int32_t file;
    // Of its first label that is trained.
    int32_t first_trained;
  };

  struct Summary {
    // Of the files as they were.
    uint64_t stamp;
    int64_t numbers;
    int64_t examples;
    // Lines that were left out for having nothing to train on.
    int64_t empty;
    int64_t longest;
    // The largest id, and the file and line that first have it. Text has no line.
    int64_t largest;
    int64_t largest_file;
    int64_t largest_line;
  };

  // Finds it in `folder`, or makes it there, with progress on a terminal. Of several processes, one makes it and the
  // others wait. It is made again if a file's size or time has changed.
  static absl::StatusOr<TokenCache> Open(const Corpus& corpus, const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  const MappedFile& file() const { return file_; }
  const Summary& summary() const { return summary_; }
  // At the start of the file: all tokens, or for each example its ids and then its labels.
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
