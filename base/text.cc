#include "sluice/base/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace sluice {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string Suggest(std::string_view word, const std::vector<std::string>& choices) {
  const std::string lower = absl::AsciiStrToLower(word.substr(0, 200));
  const std::string* best = nullptr;
  size_t best_distance = word.size() > 4 ? 3 : 2;
  for (const std::string& choice : choices) {
    if (const size_t distance = EditDistance(lower, choice); distance < best_distance) {
      best = &choice;
      best_distance = distance;
    }
  }
  if (best != nullptr) return absl::StrCat("did you mean \"", *best, "\"?");
  return absl::StrCat("the choices are ", absl::StrJoin(choices, ", "));
}

std::string Printable(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    // UTF-8 spells the control characters U+0080 to U+009F with the first byte 0xC2.
    const bool wide = text[i] == '\xC2' && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80;
    if (wide || (absl::ascii_iscntrl(text[i]) && text[i] != '\t' && text[i] != '\n')) {
      absl::StrAppendFormat(&shown, "\\x%02x", static_cast<uint8_t>(text[wide ? ++i : i]));
    } else {
      shown += text[i];
    }
  }
  return shown;
}

void Warn(std::string_view message) { std::cerr << absl::StrCat("sluice: warning: ", Printable(message), "\n"); }

std::string Count(int64_t number, std::string_view noun) {
  const char* plural = noun.ends_with("ch") ? "es" : "s";
  return absl::StrCat(number, " ", noun, number == 1 ? "" : plural);
}

std::optional<int64_t> ParseBytes(std::string_view text) {
  const size_t digits = std::min(text.size(), text.find_last_of("0123456789.") + 1);
  const std::string unit = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text.substr(digits)));
  double bytes = 0;
  if (!absl::SimpleAtod(text.substr(0, digits), &bytes)) return std::nullopt;
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string rest = unit.substr(1);
    if (power == std::string_view::npos || (!rest.empty() && rest != "b" && rest != "i" && rest != "ib"))
      return std::nullopt;
    bytes *= std::pow(rest == "b" ? 1000 : 1024, power + 1);
  }
  return bytes >= 1 && bytes < 0x1p62 ? std::optional(static_cast<int64_t>(bytes)) : std::nullopt;
}

std::string FormatBytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, bytes, kUnits[unit]);
}

}  // namespace sluice
