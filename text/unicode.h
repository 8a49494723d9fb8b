// UTF-8.

#ifndef SLUICE_TEXT_UNICODE_H_
#define SLUICE_TEXT_UNICODE_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Of the longest start that is valid.
size_t ValidUtf8Length(std::string_view text);
void AppendUtf8(char32_t code, std::string& out);

// The rest take valid text.
std::vector<std::string_view> Characters(std::string_view text);
char32_t FirstCode(std::string_view text);
char32_t LastCode(std::string_view text);

// By the White_Space property.
bool IsSpace(char32_t code);
// A letter, a mark, a digit or a connector such as the underscore.
bool IsWordCharacter(char32_t code);
// The number of bytes at that end whose characters all pass.
size_t LeadingBytes(std::string_view text, bool (*passes)(char32_t));
size_t TrailingBytes(std::string_view text, bool (*passes)(char32_t));

// `form` is NFC, NFD, NFKC or NFKD.
std::string Normalize(std::string_view text, std::string_view form);

}  // namespace sluice

#endif  // SLUICE_TEXT_UNICODE_H_
