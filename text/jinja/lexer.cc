#include "sluice/text/jinja/lexer.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

using enum Token::Kind;

// Consumes what follows a backslash in a string, and appends what it stands for in Python.
void TakeEscape(std::string_view& rest, std::string& text) {
  const char kind = rest[0];
  const size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  if (const size_t simple = std::string_view("nrtabfv\\'\"\n").find(kind); simple != std::string_view::npos) {
    if (kind != '\n') text += "\n\r\t\a\b\f\v\\'\""[simple];
    rest.remove_prefix(1);
  } else if (uint32_t code = 0; digits > 0 && rest.size() > digits &&
                                absl::SimpleHexAtoi(rest.substr(1, digits), &code) && code <= 0x10FFFF &&
                                (code & ~0x7FF) != 0xD800) {
    AppendUtf8(code, text);
    rest.remove_prefix(1 + digits);
  } else if (digits > 0 || kind == 'N' || absl::ascii_isdigit(kind)) {
    throw std::runtime_error(std::string("the escape \\") + kind + " is not supported in this form");
  } else {
    text += '\\';
  }
}

std::string TakeString(std::string_view& rest) {
  const char quote = rest[0];
  std::string text;
  for (rest.remove_prefix(1); !rest.empty();) {
    const char next = rest[0];
    rest.remove_prefix(1);
    if (next == quote) return text;
    next == '\\' && !rest.empty() ? TakeEscape(rest, text) : text.push_back(next);
  }
  throw std::runtime_error("a string does not end");
}

// `follows_dot` tells the index in `list.0.name` from the start of a fraction.
Token TakeToken(std::string_view& rest, bool follows_dot) {
  if (rest[0] == '\'' || rest[0] == '"') return {kString, TakeString(rest)};
  const auto word_end = [&](size_t from) -> size_t {
    return std::find_if_not(rest.begin() + from, rest.end(),
                            [](char c) { return absl::ascii_isalnum(c) || c == '_'; }) -
           rest.begin();
  };
  const bool number = absl::ascii_isdigit(rest[0]);
  size_t length = word_end(0);
  while (number && !follows_dot && length + 1 < rest.size() && absl::ascii_isdigit(rest[length + 1]) &&
         (rest[length] == '.' || (rest[length] == '-' && rest[length - 1] == 'e')))
    length = word_end(length + 1);
  for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) length = rest.starts_with(pair) ? 2 : length;
  Token token{number ? kNumber : kWord, std::string(rest.substr(0, std::max<size_t>(1, length)))};
  rest.remove_prefix(token.text.size());
  return token;
}

// Lexes the rest of a tag, including its closing delimiter `end`. Returns the whitespace control sign before the
// delimiter: '-', '+', or '\0' if there is none.
char TakeTag(std::string_view& rest, const std::string& end, std::vector<Token>& tokens) {
  for (int braces = 0; !(rest = absl::StripLeadingAsciiWhitespace(rest)).empty();) {
    const char sign = rest[0] == '-' || rest[0] == '+' ? rest[0] : '\0';
    if (std::string_view after = rest.substr(sign == '\0' ? 0 : 1); braces == 0 && absl::ConsumePrefix(&after, end)) {
      rest = after;
      tokens.push_back({kWord, end});
      return sign;
    }
    braces += rest[0] == '{' ? 1 : rest[0] == '}' ? -1 : 0;
    tokens.push_back(TakeToken(rest, tokens.back().text == "."));
  }
  throw std::runtime_error("a tag does not end");
}

char TakeComment(std::string_view& rest) {
  const size_t end = rest.find("#}");
  if (end == std::string_view::npos) throw std::runtime_error("a comment does not end");
  const char sign = end > 0 ? rest[end - 1] : '\0';
  rest.remove_prefix(end + 2);
  return sign;
}

// Returns the offset of the next tag or comment, or within a raw block that of its endraw.
size_t NextTag(std::string_view rest, bool raw) {
  for (size_t start = rest.find('{'); start + 1 < rest.size() && start != std::string_view::npos;
       start = rest.find('{', start + 1)) {
    const char kind = rest[start + 1];
    const size_t word = std::min(rest.size(), rest.find_first_not_of("-+ \t\n", start + 2));
    if (raw ? kind == '%' && rest.substr(word).starts_with("endraw") : kind == '{' || kind == '%' || kind == '#')
      return start;
  }
  return std::string_view::npos;
}

}  // namespace

std::vector<Token> Lex(std::string_view source) {
  const std::string whole = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  std::string_view rest = absl::StripSuffix(whole, "\n");
  std::vector<Token> tokens;
  for (bool raw = false;;) {
    const size_t start = NextTag(rest, raw);
    std::string_view text = rest.substr(0, start);
    if (start == std::string_view::npos) {
      tokens.insert(tokens.end(), {{kText, std::string(text)}, {kEnd, "the end"}});
      return tokens;
    }
    const char kind = rest[start + 1];
    rest.remove_prefix(start + 2);
    if (absl::ConsumePrefix(&rest, "-")) {
      text = absl::StripTrailingAsciiWhitespace(text);
    } else if (!absl::ConsumePrefix(&rest, "+") && kind != '{') {
      const std::string_view bare = text.substr(0, text.find_last_not_of(" \t") + 1);
      const char* end = bare.data() + bare.size();
      if (end == whole.data() || end[-1] == '\n') text = bare;
    }
    tokens.push_back({kText, std::string(text)});
    if (kind != '#') tokens.push_back({kWord, {'{', kind}});
    const char sign = kind == '#' ? TakeComment(rest) : TakeTag(rest, kind == '{' ? "}}" : "%}", tokens);
    const std::string name = kind == '%' && tokens.end()[-3].text == "{%" ? tokens.end()[-2].text : "";
    raw = name == "raw";
    if (raw || name == "endraw") tokens.resize(tokens.size() - 3);
    if (sign == '-') {
      rest = absl::StripLeadingAsciiWhitespace(rest);
    } else if (sign != '+' && kind != '{' && !raw) {
      absl::ConsumePrefix(&rest, "\n");
    }
  }
}

}  // namespace sluice::jinja
