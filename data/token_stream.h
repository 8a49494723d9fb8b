// A corpus as one sequence of tokens, read in place from memory-mapped files.
#ifndef SLUICE_DATA_TOKEN_STREAM_H_
#define SLUICE_DATA_TOKEN_STREAM_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/data/data_files.h"
#include "sluice/data/token_cache.h"

namespace sluice {

// Anything wrong is bad input that names the file.
class TokenStream {
 public:
  // Joins files of tokens, or of text with a token for each byte. It checks the first 2^28 against the vocabulary;
  // Read() checks the rest as they come.
  static absl::StatusOr<TokenStream> Open(const std::vector<DataFile>& files, int64_t vocabulary_size);
  static TokenStream Of(const TokenCache& cache, int64_t vocabulary_size);

  int64_t size() const { return parts_.back().first + parts_.back().count; }
  absl::Status Read(int64_t first, std::span<int64_t> out) const;

 private:
  struct Part {
    std::filesystem::path path;
    MappedFile file;
    // Of the header, and of each token.
    int64_t header_bytes = 0;
    int64_t token_bytes = 1;
    // Its place in the whole sequence.
    int64_t first = 0;
    int64_t count = 0;
  };

  static absl::StatusOr<Part> OpenPart(const DataFile& source);
  absl::Status CheckStart() const;

  int64_t vocabulary_size_ = 0;
  std::vector<Part> parts_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_TOKEN_STREAM_H_
