// The tokenised files of one source of data, before a sequence length is applied.

#ifndef SLUICE_DATA_TOKEN_DATA_H_
#define SLUICE_DATA_TOKEN_DATA_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/data_files.h"
#include "sluice/data/dataset.h"
#include "sluice/data/token_cache.h"
#include "sluice/data/token_stream.h"

namespace sluice {

// The cap on the default sequence length of a token stream.
inline constexpr int64_t kLongestByDefault = 1024;

// What a source's tokens depend on, besides its files and the config.
struct TokenContext {
  // The folder that holds the model's tokenizer.
  std::filesystem::path tokenizer;
  int64_t vocabulary_size = 0;
  // The day that a chat template takes for today.
  absl::CivilDay date;
  // The default of data.strict.
  bool strict = true;
  // Whether the data is preference pairs.
  bool pairs = false;
};

// Either one stream of tokens, or separate examples. Problems with the files are bad input.
class TokenData {
 public:
  // Opens `files`, which were found at config.path, and tokenises them into the cache if needed.
  static absl::StatusOr<TokenData> Open(const proto::DataConfig& config, const std::vector<DataFile>& files,
                                        const TokenContext& context);

  bool has_examples() const { return !stream_; }
  const std::vector<DataFile>& files() const { return corpus_.files; }
  const TokenCache::Remarks& remarks() const { return cache_.remarks(); }
  // Returns the default sequence length: the longest example's, or for a stream kLongestByDefault if the stream is that
  // long. The result is at most `limit`, the model's maximum.
  int64_t DefaultSequenceLength(int64_t limit) const;
  // Returns a text that tells corpora apart by their size and a sample. Checkpoints store the fingerprint, so the way
  // that it is computed must not change.
  std::string Fingerprint() const;
  // Like Fingerprint(), but over all that was tokenised, or over the first 2^28 tokens of files that are read in place.
  uint64_t Checksum() const { return stream_ ? stream_->checksum() : cache_.summary().checksum; }

  // Returns the samples for a sequence length T of `length`. Sample i of a stream is tokens i*T to i*T+T inclusive: T
  // inputs, and the same tokens shifted by one as targets. Examples are padded to the longest in their microbatch. An
  // example longer than T is bad input, unless the config says to truncate or drop it. Appends any warnings to `notes`.
  absl::StatusOr<Dataset> Cut(int64_t length, std::vector<std::string>& notes) const;

 private:
  absl::StatusOr<Dataset> CutExamples(int64_t length, std::vector<std::string>& notes) const;

  proto::DataConfig config_;
  Corpus corpus_;
  TokenCache cache_;
  std::optional<TokenStream> stream_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_TOKEN_DATA_H_
