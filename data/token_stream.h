// A corpus as one sequence of tokens, read in place from its files.
#ifndef SLUICE_DATA_TOKEN_STREAM_H_
#define SLUICE_DATA_TOKEN_STREAM_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/data/data_files.h"
#include "sluice/data/token_cache.h"

namespace sluice {

// Every error is bad input that names the file.
class TokenStream {
 public:
  // Concatenates token files, or text files where each byte is a token. Checks the first 2^28 tokens against the
  // vocabulary; Read() checks the rest as it reads them.
  static absl::StatusOr<TokenStream> Open(const std::vector<DataFile>& files, int64_t vocabulary_size);
  static absl::StatusOr<TokenStream> Of(const TokenCache& cache, int64_t vocabulary_size);

  int64_t size() const { return parts_.back().first + parts_.back().count; }
  // The CRC-32C, as int32 values, of all tokens of a cache or of the first 2^28 of token files.
  uint64_t checksum() const { return checksum_; }
  // Fails if a file has changed since it was opened.
  absl::Status Read(int64_t first, std::span<int64_t> out) const;

 private:
  struct Part {
    std::filesystem::path path;
    InputFile::Version version;
    // Only a cache stays open. Token files may be more than a process can keep open.
    std::optional<InputFile> file;
    // The sizes of the file's header and of each token.
    int64_t header_bytes = 0;
    int64_t token_bytes = 1;
    // The index of the file's first token in the whole stream, and the file's number of tokens.
    int64_t first = 0;
    int64_t count = 0;
  };

  static absl::StatusOr<Part> OpenPart(const DataFile& source);
  static absl::StatusOr<std::string> BytesOf(const Part& part, int64_t first, int64_t count);
  absl::Status CheckStart();

  int64_t vocabulary_size_ = 0;
  uint64_t checksum_ = 0;
  std::vector<Part> parts_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_TOKEN_STREAM_H_
