// Formatting and parsing helpers for user-facing text.
#ifndef SLUICE_BASE_TEXT_H_
#define SLUICE_BASE_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Returns a hint for an unknown word: `did you mean "x"?` if a choice is close, else the list of choices.
std::string Suggest(std::string_view word, const std::vector<std::string>& choices);

// Returns `text` with each control character other than a tab or a line feed written as an escape, such as \x1b, so
// that a terminal shows it and does not obey it.
std::string Printable(std::string_view text);

// Prints a warning on standard error.
void Warn(std::string_view message);

// Formats a number with its noun: "1 stage", "2 stages", "3 microbatches".
std::string Count(int64_t number, std::string_view noun);

// Formats a size in binary units: "512 B", "1.5 GiB".
std::string FormatBytes(double bytes);

// Parses a size such as "4096", "25 MiB" or "1.5GB". K, M, G and T alone are powers of 1024. Returns nullopt if the
// text is malformed, or the size is under one byte or too large.
std::optional<int64_t> ParseBytes(std::string_view text);

}  // namespace sluice

#endif  // SLUICE_BASE_TEXT_H_
