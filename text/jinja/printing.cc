#include "sluice/text/jinja/printing.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

std::string FloatText(double number) {
  const bool plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  std::array<char, 64> digits = {};
  const std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number,
                                                      plain ? std::chars_format::fixed : std::chars_format::scientific)
                                            .ptr);
  return plain && !absl::StrContains(text, '.') ? text + ".0" : text;
}

// Escapes a piece of a Python string literal that stands between two `quote` characters.
std::string PythonEscaped(std::string_view piece, char quote) {
  std::string escaped;
  for (size_t place = 0; place < piece.size(); place = NextCharacter(piece, place)) {
    const uint32_t code = FirstCodePoint(piece.substr(place));
    if (code == '\n' || code == '\r' || code == '\t') {
      escaped += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (IsPrintable(code)) {
      if (code == '\\' || code == quote) escaped += '\\';
      AppendUtf8(code, escaped);
    } else {
      absl::StrAppendFormat(&escaped, "\\%c%0*x",
                            code < 0x100     ? 'x'
                            : code < 0x10000 ? 'u'
                                             : 'U',
                            code < 0x100     ? 2
                            : code < 0x10000 ? 4
                                             : 8,
                            code);
    }
  }
  return escaped;
}

void Represent(const Value& value, Text& out) {
  if (const Text* text = value.text()) {
    const std::string_view quote =
        absl::StrContains(text->bytes(), '\'') && !absl::StrContains(text->bytes(), '"') ? "\"" : "'";
    out.Append(quote);
    out.Append(
        text->Rewritten([&](std::string_view piece) { return PythonEscaped(piece, quote[0]); }, /*quoted=*/true));
    out.Append(quote);
  } else if (const List* list = value.list(); list != nullptr && list->kind != List::Kind::kGenerator) {
    const bool tuple = list->kind == List::Kind::kTuple;
    out.Append(tuple ? "(" : "[");
    for (const char* comma = ""; const Value& item : list->items) {
      out.Append(std::exchange(comma, ", "));
      Represent(item, out);
    }
    out.Append(!tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
  } else if (const Dict* dict = value.dict()) {
    out.Append("{");
    for (const char* comma = ""; const auto& [key, item] : dict->items) {
      out.Append(std::exchange(comma, ", "));
      Represent(key, out);
      out.Append(": ");
      Represent(item, out);
    }
    out.Append("}");
  } else if (value.is_bool()) {
    out.Append(value.IsTrue() ? "True" : "False");
  } else if (value.is_number()) {
    out.Append(value.is_float() ? FloatText(value.Number()) : absl::StrCat(value.Integer()));
  } else if (value.is_none() || value.is_undefined()) {
    out.Append(value.is_none() ? "None" : "Undefined");
  } else {
    Refuse("cannot print a " + (value.list() != nullptr ? "generator" : value.TypeName()));
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const Arguments& arguments)
      : ascii_(arguments.Get(0, "ensure_ascii").IsTrue()), sorts_(arguments.Get(3, "sort_keys").IsTrue()) {
    if (const Value indent = arguments.Get(1, "indent"); !indent.is_none()) {
      indent_ =
          indent.is_integer() ? std::string(std::clamp<int64_t>(indent.Integer(), 0, 1024), ' ') : indent.String();
      comma_ = ",";
    }
    if (const Value separators = arguments.Get(2, "separators"); !separators.is_none()) {
      const Value pair = separators.Items();
      comma_ = pair.list()->items.at(0).String();
      colon_ = pair.list()->items.at(1).String();
    }
  }

  void Write(const Value& value, int level, Text& out) const {
    if (value.text() != nullptr) return WriteString(*value.text(), out);
    if (value.is_none() || value.is_bool())
      return out.Append(value.is_none() ? "null" : value.IsTrue() ? "true" : "false");
    if (value.is_number()) return Represent(value, out);
    const bool mapping = value.dict() != nullptr;
    if (!mapping && (value.list() == nullptr || value.list()->kind == List::Kind::kGenerator))
      Refuse("cannot write " + value.TypeName() + " as JSON");
    std::vector<Value> items = value.Items().list()->items;
    if (mapping && sorts_) std::ranges::sort(items, {}, &Value::String);
    out.Append(mapping ? "{" : "[");
    for (const Value& item : items) {
      if (&item != items.data()) out.Append(comma_);
      NewLine(level + 1, out);
      if (mapping) {
        Text key;
        item.text() != nullptr ? key.Append(*item.text()) : Write(item, 0, key);
        WriteString(key, out);
        out.Append(colon_);
      }
      Write(mapping ? *value.dict()->Find(item) : item, level + 1, out);
    }
    if (!items.empty()) NewLine(level, out);
    out.Append(mapping ? "}" : "]");
  }

 private:
  void WriteString(const Text& text, Text& out) const {
    const auto escape = [&](std::string_view piece) {
      const std::string literal = Json(piece).dump(-1, ' ', ascii_);
      return literal.substr(1, literal.size() - 2);
    };
    out.Append("\"");
    out.Append(text.Rewritten(escape, /*quoted=*/true));
    out.Append("\"");
  }

  void NewLine(int level, Text& out) const {
    for (int i = 0; indent_ && i <= level; ++i) out.Append(i == 0 ? "\n" : *indent_);
  }

  const bool ascii_;
  const bool sorts_;
  std::optional<std::string> indent_;
  std::string comma_ = ", ";
  std::string colon_ = ": ";
};

}  // namespace

void Print(const Value& value, Text& out) {
  if (value.text() != nullptr) return out.Append(*value.text());
  if (!value.is_undefined()) Represent(value, out);
}

Value Printed(const Value& value) {
  if (value.text() != nullptr) return value;
  Text text;
  Print(value, text);
  return text;
}

Text ToJson(const Value& value, const Arguments& arguments) {
  Text text;
  JsonWriter(arguments).Write(value, 0, text);
  return text;
}

Text EscapeHtml(const Text& text) {
  if (text.is_markup) return text;
  Text escaped = text.Rewritten([](std::string_view piece) {
    return absl::StrReplaceAll(piece, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}});
  });
  escaped.is_markup = true;
  return escaped;
}

}  // namespace sluice::jinja
