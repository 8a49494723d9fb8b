#include "sluice/text/added_tokens.h"

#include <algorithm>
#include <utility>

#include "sluice/text/unicode.h"

namespace sluice {

void AddedTokens::Add(Token token) {
  if (token.text.empty()) return;
  std::vector<Token>& list = by_first_byte_[static_cast<uint8_t>(token.text[0])];
  const auto place =
      std::ranges::find_if(list, [&](const Token& other) { return other.text.size() < token.text.size(); });
  list.insert(place, std::move(token));
}

void AddedTokens::Cut(std::string_view text, Visitor visit) const {
  size_t done = 0;
  for (size_t place = 0; place < text.size();) {
    const std::vector<Token>& list = by_first_byte_[static_cast<uint8_t>(text[place])];
    const auto token =
        std::ranges::find_if(list, [&](const Token& each) { return text.substr(place).starts_with(each.text); });
    if (token == list.end()) {
      ++place;
      continue;
    }
    size_t start = std::exchange(place, place + token->text.size());
    if (token->whole_word && ((start > 0 && IsWordCharacter(LastCodePoint(text.substr(0, start)))) ||
                              (place < text.size() && IsWordCharacter(FirstCodePoint(text.substr(place)))))) {
      continue;
    }
    if (token->strips_left) start -= TrailingBytes(text.substr(done, start - done), IsSpace);
    if (token->strips_right) place += LeadingBytes(text.substr(place), IsSpace);
    if (start > done) visit(text.substr(done, start - done), std::nullopt);
    visit(text.substr(start, place - start), token->id);
    done = place;
  }
  if (done < text.size()) visit(text.substr(done), std::nullopt);
}

}  // namespace sluice
