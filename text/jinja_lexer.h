// Cuts a template into tokens, with the white space rules that `transformers` sets: trim_blocks and lstrip_blocks.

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

// The last is kEnd. It throws std::runtime_error.
std::vector<Token> Lex(std::string_view source);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_LEXER_H_
