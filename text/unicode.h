// UTF-8 encoding and decoding, character classes and Unicode normalization.

#ifndef SLUICE_TEXT_UNICODE_H_
#define SLUICE_TEXT_UNICODE_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Returns the length in bytes of the longest prefix of `text` that is valid UTF-8.
size_t ValidUtf8Length(std::string_view text);
void AppendUtf8(char32_t code, std::string& out);

// All functions below require valid UTF-8. FirstCodePoint() and LastCodePoint() return a code point.
std::vector<std::string_view> Characters(std::string_view text);
// Returns the offset of the character after the one at `place`.
size_t NextCharacter(std::string_view text, size_t place);
// Returns `place`, or if that is inside a character, the offset of that character.
size_t CharacterStart(std::string_view text, size_t place);
size_t CountCharacters(std::string_view text);
char32_t FirstCodePoint(std::string_view text);
char32_t LastCodePoint(std::string_view text);

// Whether a code point has Unicode's White_Space property.
bool IsSpace(char32_t code);
// Whether a code point is a letter, a mark, a digit or a connector such as the underscore.
bool IsWordCharacter(char32_t code);
// Whether Python's repr() shows a code point as it is.
bool IsPrintable(char32_t code);
// Returns the text in upper case, or else in lower case, by the mappings of single characters.
std::string WithCase(std::string_view text, bool upper);
// Return the length in bytes of the longest prefix, or suffix, whose characters all satisfy `passes`.
size_t LeadingBytes(std::string_view text, bool (*passes)(char32_t));
size_t TrailingBytes(std::string_view text, bool (*passes)(char32_t));

// Returns `text` in the Unicode normalization form `form`, which is NFC, NFD, NFKC or NFKD.
std::string Normalize(std::string_view text, std::string_view form);

}  // namespace sluice

#endif  // SLUICE_TEXT_UNICODE_H_
