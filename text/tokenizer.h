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
  struct Encoding {
    std::vector<int32_t> ids;
    // For each byte offset given to Encode() in `marks`, the number of tokens that lie wholly before it.
    std::vector<size_t> marks;
  };

  // Parses the text of tokenizer.json. A model other than BPE, or an unimplemented feature, gives a kInvalidArgument
  // that names it. `more_tokens` is added_tokens_decoder of tokenizer_config.json, which may list added tokens that
  // tokenizer.json lacks.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Parse(std::string_view json, const Json& more_tokens = {});
  // Returns a tokenizer in which each byte is a token.
  static std::unique_ptr<Tokenizer> Bytes();

  // Returns a byte offset near the end of a long text at which the text can be split without changing its token ids, or
  // 0 if there is none.
  static size_t SafeCut(std::string_view text);

  virtual ~Tokenizer() = default;

  // Tokenizes `text`, without adding prefix() and suffix(). `marks` are byte offsets in ascending order, which the
  // result converts to token offsets. Set `continues` if the text is what follows a SafeCut().
  virtual absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const size_t> marks, bool continues) = 0;
  // The special tokens that the post-processor puts before and after a text, such as BOS.
  virtual std::span<const int32_t> prefix() const { return {}; }
  virtual std::span<const int32_t> suffix() const { return {}; }

  // Returns the id of a token in the vocabulary or among the added tokens.
  virtual std::optional<int32_t> Find(const std::string& token) const = 0;
  // Returns a token's bytes, which may be only part of a UTF-8 character. An unknown id gives an empty string.
  virtual std::string Decode(int32_t id) const = 0;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_TOKENIZER_H_
