// Wording shared by messages.
#ifndef SLUICE_BASE_TEXT_H_
#define SLUICE_BASE_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// What to offer for an unknown word: `did you mean "x"?` if a choice is close, else the list of choices.
std::string Suggest(std::string_view word, const std::vector<std::string>& choices);

// "1 stage", "2 stages", "3 microbatches".
std::string Count(int64_t number, std::string_view noun);

// "512 B", "1.5 GiB".
std::string FormatBytes(double bytes);

// From "4096", "25 MiB" or "1.5GB". K, M, G and T alone are powers of 1024. None unless it is at least one byte.
std::optional<int64_t> ParseBytes(std::string_view text);

}  // namespace sluice

#endif  // SLUICE_BASE_TEXT_H_
