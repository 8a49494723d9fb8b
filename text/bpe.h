// Byte-pair encoding of one word.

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
  // From the "model" of tokenizer.json. It may throw Json's exceptions.
  static absl::StatusOr<Bpe> Parse(const Json& model);

  // A character that the vocabulary lacks becomes its bytes, or the unknown token, or else nothing.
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
  // A word that is a token is taken whole.
  bool ignores_merges_ = false;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_BPE_H_
