// Splits a Jinja template into tokens, with the whitespace rules that `transformers` sets: trim_blocks and
// lstrip_blocks.

#ifndef SLUICE_TEXT_JINJA_LEXER_H_
#define SLUICE_TEXT_JINJA_LEXER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kString,
    kNumber,
    // A name, an operator, or one of {{ }} {% %}.
    kWord,
    kEnd,
  };

  Kind kind;
  std::string text;
};

// Returns the template's tokens, of which the last is kEnd. Throws std::runtime_error if the source is malformed.
std::vector<Token> Lex(std::string_view source);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_LEXER_H_
