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

// Of a stream's samples.
inline constexpr int64_t kLongestByDefault = 1024;

struct Dataset {
  int64_t samples = 0;
  // As in Task.
  std::function<absl::StatusOr<Microbatch>(std::span<const int64_t> samples)> read;
  std::function<SequenceSize(int64_t sample)> size_of;
  // What the user should know, such as how many examples are truncated.
  std::vector<std::string> notes;
};

// The files of one path, before they are cut to a length: a stream of tokens, or examples. Anything wrong is bad input.
class TokenData {
 public:
  // `tokenizer` is the folder with the model's.
  static absl::StatusOr<TokenData> Open(const proto::DataConfig& config, const std::filesystem::path& path,
                                        const std::filesystem::path& tokenizer, int64_t vocabulary_size);

  bool has_examples() const { return !stream_; }
  // The length that suits it, within the model's `limit`.
  int64_t NaturalLength(int64_t limit) const;
  // Tells corpora apart without reading them whole. Checkpoints keep it, so it must not change.
  std::string Fingerprint() const;

  // Sample i of a stream is tokens i*T to i*T+T inclusive: T inputs, and the same shifted by one. Examples are padded
  // to the longest in their microbatch.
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
