#include "sluice/text/jinja_lexer.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace sluice::jinja {
namespace {

using enum Token::Kind;

std::string TakeString(std::string_view& rest) {
  std::string text;
  for (size_t i = 1; i < rest.size(); ++i) {
    if (rest[i] == rest[0]) {
      rest.remove_prefix(i + 1);
      return text;
    }
    if (rest[i] != '\\' || i + 1 == rest.size()) {
      text += rest[i];
      continue;
    }
    ++i;
    const size_t escape = std::string_view("nrt\\'\"").find(rest[i]);
    if (escape == std::string_view::npos)
      throw std::runtime_error(std::string("the escape \\") + rest[i] + " is not supported");
    text += "\n\r\t\\'\""[escape];
  }
  throw std::runtime_error("a string does not end");
}

Token TakeToken(std::string_view& rest) {
  if (rest[0] == '\'' || rest[0] == '"') return {kString, TakeString(rest)};
  const bool number = absl::ascii_isdigit(rest[0]);
  size_t length =
      std::ranges::find_if_not(rest, [](char c) { return absl::ascii_isalnum(c) || c == '_'; }) - rest.begin();
  for (const std::string_view pair : {"==", "!=", "<=", ">=", "//"}) length = rest.starts_with(pair) ? 2 : length;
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
    tokens.push_back(TakeToken(rest));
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

}  // namespace

std::vector<Token> Lex(std::string_view source) {
  const std::string whole = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  std::string_view rest = absl::StripSuffix(whole, "\n");
  std::vector<Token> tokens;
  while (true) {
    size_t start = rest.find('{');
    while (start < rest.size() && rest.find_first_of("{%#", start + 1) != start + 1) start = rest.find('{', start + 1);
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
    if (sign == '-') {
      rest = absl::StripLeadingAsciiWhitespace(rest);
    } else if (sign != '+' && kind != '{') {
      absl::ConsumePrefix(&rest, "\n");
    }
  }
}

}  // namespace sluice::jinja
