#include "sluice/text/unicode.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "utf8proc.h"

namespace sluice {
namespace {

const utf8proc_uint8_t* Bytes(std::string_view text) { return reinterpret_cast<const utf8proc_uint8_t*>(text.data()); }
bool Continues(char byte) { return (byte & 0xC0) == 0x80; }
bool IsAscii(char byte) { return (byte & 0x80) == 0; }

size_t FirstLength(std::string_view text) {
  return std::find_if_not(text.begin() + 1, text.end(), Continues) - text.begin();
}

size_t LastLength(std::string_view text) {
  return std::find_if_not(text.rbegin(), text.rend() - 1, Continues) - text.rbegin() + 1;
}

}  // namespace

size_t ValidUtf8Length(std::string_view text) {
  size_t place = 0;
  while (place < text.size()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length =
        IsAscii(text[place]) ? 1 : utf8proc_iterate(Bytes(text) + place, std::ssize(text.substr(place)), &code);
    if (length < 0) break;
    place += length;
  }
  return place;
}

void AppendUtf8(char32_t code, std::string& out) {
  std::array<utf8proc_uint8_t, 4> bytes = {};
  out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data()));
}

std::vector<std::string_view> Characters(std::string_view text) {
  std::vector<std::string_view> characters;
  for (; !text.empty(); text.remove_prefix(characters.back().size()))
    characters.push_back(text.substr(0, FirstLength(text)));
  return characters;
}

size_t NextCharacter(std::string_view text, size_t place) { return place + FirstLength(text.substr(place)); }

size_t CharacterStart(std::string_view text, size_t place) {
  while (place > 0 && place < text.size() && Continues(text[place])) --place;
  return place;
}

size_t CountCharacters(std::string_view text) { return text.size() - std::ranges::count_if(text, Continues); }

char32_t FirstCodePoint(std::string_view text) {
  utf8proc_int32_t code = 0;
  utf8proc_iterate(Bytes(text), std::ssize(text), &code);
  return code;
}

char32_t LastCodePoint(std::string_view text) { return FirstCodePoint(text.substr(text.size() - LastLength(text))); }

bool IsSpace(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsWordCharacter(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC;
}

bool IsPrintable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string WithCase(std::string_view text, bool upper) {
  std::string result;
  for (; !text.empty(); text.remove_prefix(FirstLength(text))) {
    const auto code = static_cast<utf8proc_int32_t>(FirstCodePoint(text));
    AppendUtf8(upper ? utf8proc_toupper(code) : utf8proc_tolower(code), result);
  }
  return result;
}

size_t LeadingBytes(std::string_view text, bool (*passes)(char32_t)) {
  std::string_view rest = text;
  while (!rest.empty() && passes(FirstCodePoint(rest))) rest.remove_prefix(FirstLength(rest));
  return text.size() - rest.size();
}

size_t TrailingBytes(std::string_view text, bool (*passes)(char32_t)) {
  std::string_view rest = text;
  while (!rest.empty() && passes(LastCodePoint(rest))) rest.remove_suffix(LastLength(rest));
  return text.size() - rest.size();
}

std::string Normalize(std::string_view text, std::string_view form) {
  if (std::ranges::all_of(text, IsAscii)) return std::string(text);
  const int options = UTF8PROC_STABLE | (form.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t length =
      utf8proc_map(Bytes(text), std::ssize(text), &result, static_cast<utf8proc_option_t>(options));
  if (length < 0) throw std::runtime_error(utf8proc_errmsg(length));
  const std::unique_ptr<void, decltype(&std::free)> owner(result, std::free);
  return {result, result + length};
}

}  // namespace sluice
