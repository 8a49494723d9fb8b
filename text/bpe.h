// Byte-pair encoding (BPE) of one pre-tokenized word.

#ifndef SLUICE_TEXT_BPE_H_
#define SLUICE_TEXT_BPE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

class Bpe {
 public:
  // Parses the "model" object of tokenizer.json. Returns kInvalidArgument if the model is unsupported or inconsistent,
  // and may throw Json's exceptions if it is malformed.
  static absl::StatusOr<Bpe> Parse(const Json& model);

  // Appends the token ids of `word` to `ids`. A character that the vocabulary lacks becomes its byte tokens
  // (byte_fallback), or else the unknown token, or else is dropped.
  void Encode(std::string_view word, std::vector<int32_t>& ids) const;

  std::optional<int32_t> Find(std::string_view token) const;
  const absl::flat_hash_map<std::string, int32_t>& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::vector<int32_t> Symbols(std::string_view word) const;

  absl::flat_hash_map<std::string, int32_t> vocabulary_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  std::optional<int32_t> unknown_;
  bool fuses_unknowns_ = false;
  bool byte_fallback_ = false;
  // ignore_merges in tokenizer.json: a word that is in the vocabulary becomes that one token, without any merges.
  bool ignores_merges_ = false;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_BPE_H_
