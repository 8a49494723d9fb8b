// The added_tokens of tokenizer.json, which are matched in the text before pre-tokenization and BPE.

#ifndef SLUICE_TEXT_ADDED_TOKENS_H_
#define SLUICE_TEXT_ADDED_TOKENS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace sluice {

// If several tokens start at one position, the longest wins.
class AddedTokens {
 public:
  struct Token {
    std::string text;
    int32_t id = 0;
    bool strips_left = false;
    bool strips_right = false;
    bool whole_word = false;
  };
  using Visitor = absl::FunctionRef<void(std::string_view part, std::optional<int32_t> id)>;

  void Add(Token token);
  // Splits `text`, and calls `visit` with each added token and its id, and with each span between them and no id.
  void Cut(std::string_view text, Visitor visit) const;

 private:
  std::array<std::vector<Token>, 256> by_first_byte_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_ADDED_TOKENS_H_
