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

// For one thread. All text must be valid UTF-8.
class Tokenizer {
 public:
  struct Encoding {
    std::vector<int32_t> ids;
    // For each mark, how many ids lie wholly before it.
    std::vector<size_t> marks;
  };

  // From the text of tokenizer.json. What is not BPE, or not implemented, is bad input that names it.
  // `more_tokens` is added_tokens_decoder of tokenizer_config.json, which may have some that the other file lacks.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Parse(std::string_view json, const Json& more_tokens = {});
  // Each byte is a token.
  static std::unique_ptr<Tokenizer> Bytes();

  // A place near the end of a long text at which it can be cut without changing its ids, or 0.
  static size_t SafeCut(std::string_view text);

  virtual ~Tokenizer() = default;

  // Without prefix() and suffix(). `marks` are places in the text, in order. `continues` is for what follows a
  // SafeCut().
  virtual absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const size_t> marks, bool continues) = 0;
  // What the tokenizer puts around a text, such as a first token.
  virtual std::span<const int32_t> prefix() const { return {}; }
  virtual std::span<const int32_t> suffix() const { return {}; }

  virtual std::optional<int32_t> Find(const std::string& token) const = 0;
  // Its bytes, which may be part of a character. An id that it lacks has none.
  virtual std::string Decode(int32_t id) const = 0;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_TOKENIZER_H_
