// The steps of tokenizer.json that come before its model: the normalizer and the pre-tokenizer.

#ifndef SLUICE_TEXT_PRE_TOKENIZER_H_
#define SLUICE_TEXT_PRE_TOKENIZER_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// Where a span of text stands in the whole input. Some steps use this to decide whether to prepend a space.
enum class Place : uint8_t {
  kStart,
  kAfterToken,
  // The span continues a long text that was split at a Tokenizer::FindCut().
  kWithin,
};

class PreTokenizer {
 public:
  using Visitor = std::function<void(std::string_view word, Place place)>;

  // Parses the "normalizer" and "pre_tokenizer" of tokenizer.json, either of which may be null. Returns
  // kInvalidArgument for an unsupported step, and may throw Json's exceptions if one is malformed.
  static absl::StatusOr<PreTokenizer> Parse(const Json& normalizer, const Json& pre_tokenizer);

  std::string Normalized(std::string_view text, Place place) const;
  // Pre-tokenizes normalized text, and calls `visit` with each word as the vocabulary spells it.
  void ForEachWord(std::string_view text, Place place, const Visitor& visit) const { Split(0, text, place, visit); }
  // Decodes a token of the vocabulary to its bytes, undoing the ByteLevel, Metaspace or byte fallback spelling.
  std::string DecodeToken(const std::string& token) const;
  // Returns the size of DecodeToken(), more quickly.
  size_t DecodedSize(const std::string& token) const;

 private:
  using Step = std::function<void(std::string_view text, Place place, const Visitor& next)>;

  absl::Status AddNormalizer(const Json& json);
  absl::Status AddStep(const Json& json);
  absl::Status AddSplit(const std::string& expression, bool literal, const std::string& behavior, bool invert = false);
  void Split(size_t step, std::string_view text, Place place, const Visitor& visit) const;

  std::vector<std::function<void(std::string& text, Place place)>> normalizers_;
  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_PRE_TOKENIZER_H_
