#include "sluice/text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "sluice/text/jinja/printing.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool IsPythonSpace(char32_t code) { return IsSpace(code) || (code >= 0x1C && code <= 0x1F); }
bool IsNoPythonSpace(char32_t code) { return !IsPythonSpace(code); }

Text Strip(const Text& text, const Value& characters, bool left, bool right) {
  const std::string_view bytes = text.bytes();
  const auto goes = [&](size_t place) {
    Spend();
    const std::string_view character = bytes.substr(place, NextCharacter(bytes, place) - place);
    return characters.is_none() ? IsPythonSpace(FirstCodePoint(character))
                                : Search(characters.String(), character) != kNowhere;
  };
  size_t begin = 0;
  size_t end = bytes.size();
  while (left && begin < end && goes(begin)) begin = NextCharacter(bytes, begin);
  while (right && begin < end && goes(CharacterStart(bytes, end - 1))) end = CharacterStart(bytes, end - 1);
  return text.Part(begin, end);
}

// Returns the offsets of the occurrences of `needle` that do not overlap.
std::vector<size_t> Occurrences(std::string_view bytes, const std::string& needle) {
  if (needle.empty()) Refuse("cannot split at an empty string");
  std::vector<size_t> places;
  for (size_t place = 0; (place = Search(bytes, needle, place)) != kNowhere; place += needle.size())
    places.push_back(place);
  return places;
}

// Splits at the first `most` separators, or the last ones with `from_end`. A negative `most` means all.
List Split(const Text& text, const std::string& separator, int64_t most, bool from_end = false) {
  std::vector<size_t> places = Occurrences(text.bytes(), separator);
  if (most >= 0 && most < std::ssize(places))
    from_end ? places.erase(places.begin(), places.end() - most) : places.erase(places.begin() + most, places.end());
  places.push_back(text.bytes().size());
  List parts;
  for (size_t begin = 0; const size_t end : places)
    parts.Add(text.Part(std::exchange(begin, end + separator.size()), end));
  return parts;
}

List SplitAtSpaces(const Text& text, int64_t most) {
  const std::string_view bytes = text.bytes();
  Spend(std::ssize(bytes) / 2);
  List parts;
  for (size_t place = 0; (place += LeadingBytes(bytes.substr(place), IsPythonSpace)) < bytes.size();) {
    const size_t end =
        std::ssize(parts.items) == most ? bytes.size() : place + LeadingBytes(bytes.substr(place), IsNoPythonSpace);
    parts.Add(text.Part(std::exchange(place, end), end));
  }
  return parts;
}

List Lines(const Text& text, bool keeps_ends) {
  const std::string_view bytes = text.bytes();
  Spend(std::ssize(bytes) / 2);
  const auto within_line = [](char32_t code) {
    return std::u32string_view(U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029").find(code) == kNowhere;
  };
  List lines;
  for (size_t place = 0; place < bytes.size();) {
    const size_t end = place + LeadingBytes(bytes.substr(place), within_line);
    const size_t next = end == bytes.size()                     ? end
                        : bytes.substr(end).starts_with("\r\n") ? end + 2
                                                                : NextCharacter(bytes, end);
    lines.Add(text.Part(std::exchange(place, next), keeps_ends ? next : end));
  }
  return lines;
}

Text Join(const Text& separator, const List& parts) {
  Text joined;
  for (const Value& part : parts.items) {
    if (&part != parts.items.data()) joined.Append(separator);
    Print(part, joined);
  }
  return joined;
}

// Implements upper, lower, capitalize and title.
Text ChangeCase(const Text& text, std::string_view name) {
  bool starts_word = true;
  return text.Rewritten([&](std::string_view piece) {
    if (name == "upper" || name == "lower") return WithCase(piece, name == "upper");
    std::string changed;
    for (const std::string_view character : Characters(piece)) {
      changed += WithCase(character, starts_word);
      starts_word = name == "title" && WithCase(character, true) == WithCase(character, false);
    }
    return changed;
  });
}

bool HasAffix(std::string_view bytes, const Value& affix, bool at_start) {
  if (affix.list() != nullptr)
    return std::ranges::any_of(affix.list()->items, [&](const Value& each) { return HasAffix(bytes, each, at_start); });
  SpendOnBytes(affix.String().size());
  return at_start ? bytes.starts_with(affix.String()) : bytes.ends_with(affix.String());
}

// Implements str.format() for the fields {}, {0} and {name}.
Text Format(const Text& format, const Arguments& arguments) {
  const std::string_view bytes = format.bytes();
  Text result;
  size_t next = 0;
  for (size_t place = 0;;) {
    const size_t brace = std::min(bytes.find_first_of("{}", place), bytes.size());
    result.Append(format.Part(place, brace));
    if (brace == bytes.size()) return result;
    if (brace + 1 < bytes.size() && bytes[brace + 1] == bytes[brace]) {
      result.Append(bytes.substr(brace, 1));
      place = brace + 2;
      continue;
    }
    place = bytes.find('}', brace + 1) + 1;
    const std::string_view field = bytes.substr(brace + 1, place - brace - 2);
    size_t number = 0;
    const Value value = arguments.Get(field.empty()                      ? next++
                                      : absl::SimpleAtoi(field, &number) ? number
                                                                         : kNowhere,
                                      field, Value());
    if (place == 0 || value.is_undefined()) Refuse(absl::StrCat("cannot format the field {", field.substr(0, 40), "}"));
    Print(value, result);
  }
}

}  // namespace

size_t Search(std::string_view text, std::string_view needle, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  const size_t place = found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
  SpendOnBytes(std::min(place, text.size()) - from + needle.size());
  return place;
}

Value CallStringMethod(std::string_view name, const Text& text, const Arguments& arguments) {
  const std::string& bytes = text.bytes();
  const Value first = arguments.Get(0, "sep");
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return Strip(text, first, name != "rstrip", name != "lstrip");
  if (name == "split" || name == "rsplit") {
    const int64_t most = arguments.Get(1, "maxsplit", -1).Integer();
    if (!first.is_none()) return Split(text, first.String(), most, name == "rsplit");
    if (name == "split" || most < 0) return SplitAtSpaces(text, most);
  }
  if (name == "replace")
    return Join(*Printed(arguments.Get(1, "new")).text(),
                Split(text, first.String(), arguments.Get(2, "count", -1).Integer()));
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title") return ChangeCase(text, name);
  if (name == "splitlines") return Lines(text, arguments.Get(0, "keepends").IsTrue());
  if (name == "format") return Format(text, arguments);
  if (name == "isdigit" || name == "isspace") {
    Spend(std::ssize(bytes) / 2);
    return !bytes.empty() && (name == "isdigit" ? std::ranges::all_of(bytes, absl::ascii_isdigit)
                                                : LeadingBytes(bytes, IsPythonSpace) == bytes.size());
  }
  if (arguments.listed.size() == 1) {
    if (name == "startswith" || name == "endswith") return HasAffix(bytes, first, name == "startswith");
    if (name == "join") return Join(text, *first.Items().list());
    if (name == "count") return std::ssize(Occurrences(bytes, first.String()));
    if (name == "removeprefix")
      return text.Part(HasAffix(bytes, first, true) ? first.String().size() : 0, bytes.size());
    if (name == "removesuffix")
      return text.Part(0, bytes.size() - (HasAffix(bytes, first, false) ? first.String().size() : 0));
    if (name == "find" || name == "rfind") {
      const std::vector<size_t> places = Occurrences(bytes, first.String());
      if (places.empty()) return -1;
      return static_cast<int64_t>(
          CountCharacters(std::string_view(bytes).substr(0, name == "find" ? places[0] : places.back())));
    }
  }
  Refuse(absl::StrCat("the string method ", name, " is not supported in this form"));
}

Text FormatWithPercent(const Text& format, const Value& values) {
  const Value given = values.list() != nullptr && values.list()->kind == List::Kind::kTuple ? values : Tuple({values});
  const std::string_view bytes = format.bytes();
  Text result;
  for (size_t place = 0, next = 0;; place += 2) {
    const size_t begin = std::exchange(place, std::min(bytes.find('%', place), bytes.size()));
    result.Append(format.Part(begin, place));
    if (place == bytes.size()) return result;
    const std::string_view conversion = bytes.substr(place, 2);
    if (conversion == "%%") {
      result.Append("%");
    } else if (next < given.list()->items.size() && (conversion == "%s" || conversion == "%d")) {
      const Value& value = given.list()->items[next++];
      Print(conversion == "%d" ? value.Integer() : value, result);
    } else {
      Refuse("only %s and %d can be formatted, each with a value");
    }
  }
}

}  // namespace sluice::jinja
