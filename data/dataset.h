// A language model's data, as numbered samples.

#ifndef SLUICE_DATA_DATASET_H_
#define SLUICE_DATA_DATASET_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/token_cache.h"
#include "sluice/data/token_stream.h"
#include "sluice/engine/batch.h"
#include "sluice/models/flops.h"

namespace sluice {

// The cap on the default sequence length of a token stream.
inline constexpr int64_t kLongestByDefault = 1024;

struct Dataset {
  int64_t samples = 0;
  // Makes a microbatch of the samples with these indices, like Task::read.
  std::function<absl::StatusOr<Microbatch>(std::span<const int64_t> samples)> read;
  std::function<SequenceSize(int64_t sample)> size_of;
  // Warnings for the user, such as how many examples are truncated.
  std::vector<std::string> notes;
};

// The tokenised files of data.path or eval.path, before a sequence length is applied: either one stream of tokens, or
// separate examples. Problems with the files are bad input.
class TokenData {
 public:
  // Opens the files at `path`, and tokenises them into the cache if needed. `tokenizer` is the folder that holds the
  // model's tokenizer.
  static absl::StatusOr<TokenData> Open(const proto::DataConfig& config, const std::filesystem::path& path,
                                        const std::filesystem::path& tokenizer, int64_t vocabulary_size);

  bool has_examples() const { return !stream_; }
  // Returns the default sequence length: the longest example's, or for a stream kLongestByDefault if the stream is that
  // long. The result is at most `limit`, the model's maximum.
  int64_t DefaultSequenceLength(int64_t limit) const;
  // Returns a text that tells corpora apart, without reading them whole. Checkpoints store the fingerprint, so the way
  // that it is computed must not change.
  std::string Fingerprint() const;

  // Returns the samples for a sequence length T of `length`. Sample i of a stream is tokens i*T to i*T+T inclusive: T
  // inputs, and the same tokens shifted by one as targets. Examples are padded to the longest in their microbatch. An
  // example longer than T is bad input unless `truncate` is set.
  absl::StatusOr<Dataset> Cut(int64_t length, bool truncate) const;

 private:
  absl::StatusOr<Dataset> CutExamples(int64_t length, bool truncate) const;

  std::filesystem::path path_;
  Corpus corpus_;
  TokenCache cache_;
  std::optional<TokenStream> stream_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_DATASET_H_
