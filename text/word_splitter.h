// The steps of tokenizer.json that come before its model: the normalizer and the pre-tokenizer.

#ifndef SLUICE_TEXT_WORD_SPLITTER_H_
#define SLUICE_TEXT_WORD_SPLITTER_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// Where a stretch of text stands. Some steps put a space before it.
enum class Place : uint8_t {
  kStart,
  kAfterToken,
  // It goes on from a stretch that was cut for its length.
  kWithin,
};

class WordSplitter {
 public:
  using Visitor = std::function<void(std::string_view word, Place place)>;

  // It may throw Json's exceptions.
  static absl::StatusOr<WordSplitter> Parse(const Json& normalizer, const Json& pre_tokenizer);

  std::string Normalized(std::string_view text, Place place) const;
  // Of normalized text, as the vocabulary spells them.
  void ForEachWord(std::string_view text, Place place, const Visitor& visit) const { Split(0, text, place, visit); }
  // From a token of the vocabulary to its bytes.
  std::string Unspell(const std::string& token) const;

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

#endif  // SLUICE_TEXT_WORD_SPLITTER_H_
