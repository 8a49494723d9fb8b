// Turns text into the ids that Hugging Face's `tokenizers` gives, from a model's tokenizer.json.

#ifndef SLUICE_TEXT_TOKENIZER_H_
#define SLUICE_TEXT_TOKENIZER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// A tokenizer is not thread-safe. All text must be valid UTF-8.
class Tokenizer {
 public:
  // A byte offset in a text, which Encode() converts to a number of tokens.
  struct Mark {
    enum class Rule : uint8_t {
      // Counts the tokens that end at or before the offset.
      kEndedBefore,
      // Counts the tokens that start before the offset.
      kStartedBefore,
      // Counts the leading tokens that stay the same if the text is cut off at the offset.
      kCommonPrefix,
    };

    size_t offset;
    Rule rule;
  };

  struct Encoding {
    std::vector<int32_t> ids;
    // The number of tokens for each mark.
    std::vector<size_t> marks;
  };

  // Parses the text of tokenizer.json. A model other than BPE, or an unimplemented feature, gives a kInvalidArgument
  // that names it. `config` is tokenizer_config.json, which may add tokens and change where spaces are prepended.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Parse(std::string_view json, const Json& config = Json::object());
  // Returns a tokenizer in which each byte is a token.
  static std::unique_ptr<Tokenizer> Bytes();

  virtual ~Tokenizer() = default;

  // Returns a tokenizer for another thread, which shares the vocabulary.
  virtual std::unique_ptr<Tokenizer> Clone() const = 0;

  // Returns a byte offset near the end of a long text at which the text can be split without changing its token ids,
  // whatever follows, or 0 if there is none. `continues` is as for Encode().
  virtual size_t FindCut(std::string_view text, bool continues) = 0;
  // Tokenizes `text`, without adding prefix() and suffix(). `marks` are in ascending order. Set `continues` if the text
  // is what follows a FindCut().
  virtual absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const Mark> marks, bool continues) = 0;
  // The special tokens that the post-processor puts before and after a text, such as BOS.
  virtual std::span<const int32_t> prefix() const { return {}; }
  virtual std::span<const int32_t> suffix() const { return {}; }

  // Returns the id of a token in the vocabulary or among the added tokens.
  virtual std::optional<int32_t> Find(const std::string& token) const = 0;
  // Whether the id is that of an added token, which is never split or merged.
  virtual bool IsAdded(int32_t id) const = 0;
  // Returns a token's bytes, which may be only part of a UTF-8 character. An unknown id gives an empty string.
  virtual std::string Decode(int32_t id) const = 0;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_TOKENIZER_H_
