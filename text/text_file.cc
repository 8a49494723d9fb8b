#include "sluice/text/text_file.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_replace.h"
#include "sluice/base/status.h"
#include "sluice/text/decompress.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

// TakeUtf8() and TakeUtf16() append whole characters to `out` as UTF-8 for as long as the input is valid, and return
// how many bytes they consumed.
size_t TakeUtf8(std::string_view bytes, std::string& out) {
  const size_t length = ValidUtf8Length(bytes);
  out.append(bytes.substr(0, length));
  return length;
}

size_t TakeUtf16(std::string_view bytes, bool big_endian, std::string& out) {
  const auto unit = [&](size_t place) -> char32_t {
    return static_cast<uint8_t>(bytes[place + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(bytes[place + (big_endian ? 1 : 0)]);
  };
  size_t place = 0;
  for (; place + 2 <= bytes.size(); place += 2) {
    char32_t code = unit(place);
    if ((code & 0xF800) == 0xD800) {
      if (code >= 0xDC00 || place + 4 > bytes.size() || (unit(place + 2) & 0xFC00) != 0xDC00) break;
      place += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(place) & 0x3FF));
    }
    AppendUtf8(code, out);
  }
  return place;
}

}  // namespace

bool IsUtf16(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return true;
  // Without a byte order mark, only JSON can be told reliably from a binary file of 16-bit token ids.
  return bytes.starts_with(std::string_view("{\0\"\0", 4)) || bytes.starts_with(std::string_view("\0{\0\"", 4));
}

absl::Status ForEachBlock(const std::filesystem::path& path,
                          const std::function<absl::Status(std::string_view, int64_t)>& visit) {
  // The bytes that are not yet decoded, which between blocks are at most the start of a character.
  std::string rest;
  std::string text;
  std::optional<bool> wide;
  bool big_endian = false;
  int64_t line = 1;
  const auto decode = [&](int64_t bytes, bool last) {
    const bool first = !wide;
    if (first) {
      wide = IsUtf16(rest);
      big_endian = *wide && (rest[0] == '\xFE' || rest[0] == '\0');
    }
    rest.erase(0, *wide ? TakeUtf16(rest, big_endian, text) : TakeUtf8(rest, text));
    if (first && text.starts_with("\uFEFF")) text.erase(0, 3);
    const size_t zero = text.find('\0');
    line += std::ranges::count(std::string_view(text).substr(0, zero), '\n');
    if (zero != std::string::npos) return BadInput(path.string(), ":", line, ": holds a zero byte, so it is not text");
    // A trailing CR is held back, since its LF may start the next block.
    const bool held = text.ends_with('\r') && !last;
    if (held) text.pop_back();
    absl::StrReplaceAll({{"\r\n", "\n"}}, &text);
    SLUICE_RETURN_IF_ERROR(visit(text, bytes));
    text = held ? "\r" : "";
    if (rest.size() < (last ? 1 : 4)) return absl::OkStatus();
    return BadInput(path.string(), ":", line, ": not valid ", *wide ? "UTF-16" : "UTF-8", "; save the file as UTF-8");
  };
  SLUICE_RETURN_IF_ERROR(ForEachRawBlock(path, [&](std::string_view block, int64_t bytes) {
    rest += block;
    return rest.size() < 4 ? absl::OkStatus() : decode(bytes, /*last=*/false);
  }));
  return decode(0, /*last=*/true);
}

}  // namespace sluice
