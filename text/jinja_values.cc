#include "sluice/text/jinja_values.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

constexpr int64_t kLongestRange = 100'000;

const std::string& TextOf(const Value& value) { return value.get_ref<const std::string&>(); }
int64_t IntegerOf(const Value& value) {
  const int64_t number = value.is_boolean() ? static_cast<int>(value.get<bool>()) : value.get<int64_t>();
  if (!std::in_range<int32_t>(number)) Refuse("an integer is beyond 32 bits");
  return number;
}

std::string Strip(std::string_view text, const Value& set, bool left, bool right) {
  const auto goes = [&](std::string_view character) {
    const char32_t code = FirstCodePoint(character);
    return set.is_null() ? IsSpace(code) || (code >= 0x1C && code <= 0x1F) : absl::StrContains(TextOf(set), character);
  };
  const std::vector<std::string_view> characters = Characters(text);
  auto first = characters.begin();
  auto last = characters.end();
  while (left && first != last && goes(*first)) ++first;
  while (right && first != last && goes(last[-1])) --last;
  return absl::StrJoin(first, last, "");
}

// Serializes JSON on one line, with a space after each comma and colon, as Python's json.dumps() does.
std::string OneLine(const Value& value) {
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items())
    items.push_back((value.is_object() ? Value(key).dump() + ": " : "") + OneLine(item));
  return (value.is_object() ? "{" : "[") + absl::StrJoin(items, ", ") + (value.is_object() ? "}" : "]");
}

Value Pairs(const Value& value) {
  if (!value.is_object()) Refuse("only a mapping has items");
  Value pairs = Value::array();
  for (const auto& [key, item] : value.items()) pairs.push_back(Value::array({key, item}));
  return pairs;
}

// Implements the filters select, reject, selectattr and rejectattr.
Value Select(const std::string& name, const Value& value, const Arguments& arguments) {
  const size_t first = name.ends_with("attr") ? 1 : 0;
  const Value test = arguments.Get(first, "");
  const Arguments rest{{arguments.Get(first + 1, "")}};
  Value chosen = Value::array();
  for (const Value& item : ItemsOf(value)) {
    const Value judged = first == 1 ? Subscript(item, arguments.Get(0, "")) : item;
    if ((test.is_null() ? IsTrue(judged) : Test(test, judged, rest)) == name.starts_with("select"))
      chosen.push_back(item);
  }
  return chosen;
}

Value Arithmetic(const std::string& operation, int64_t a, int64_t b) {
  if (operation == "+") return a + b;
  if (operation == "-") return a - b;
  if (operation == "*") return a * b;
  if (b == 0) Refuse("division by zero");
  const int64_t remainder = (a % b + b) % b;
  return operation == "%" ? remainder : (a - remainder) / b;
}

}  // namespace

Value Arguments::Get(size_t place, const std::string& name, const Value& otherwise) const {
  return place < listed.size() ? listed[place] : named.contains(name) ? named.at(name) : otherwise;
}

void Refuse(const std::string& message) { throw std::runtime_error(message); }

bool IsTrue(const Value& value) {
  if (value.is_string()) return !TextOf(value).empty();
  if (value.is_boolean()) return value.get<bool>();
  return value.is_number() ? value != 0 : value.is_structured() && !value.empty();
}

std::string Show(const Value& value) {
  if (value.is_structured()) Refuse("cannot print a list or a mapping; use the tojson filter");
  if (value.is_string()) return value;
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  return value.is_discarded() ? "" : value.is_null() ? "None" : value.dump();
}

std::vector<Value> ItemsOf(const Value& value) {
  std::vector<Value> items;
  if (value.is_string()) {
    for (const std::string_view character : Characters(TextOf(value))) items.emplace_back(character);
  } else if (value.is_structured()) {
    for (const auto& [key, item] : value.items()) items.push_back(value.is_object() ? Value(key) : item);
  } else if (!value.is_discarded()) {
    Refuse(Show(value) + " has no items");
  }
  return items;
}

Value Subscript(const Value& value, const Value& key) {
  if (value.is_discarded()) Refuse("it looks for " + Show(key) + " in something that is not defined");
  if (value.is_object()) return key.is_string() && value.contains(TextOf(key)) ? value[TextOf(key)] : Undefined();
  if (!key.is_number_integer() || !(value.is_array() || value.is_string())) return Undefined();
  if (value.is_string()) return Subscript(ItemsOf(value), key);
  const int64_t size = std::ssize(value);
  const int64_t index = IntegerOf(key) < 0 ? IntegerOf(key) + size : IntegerOf(key);
  return index >= 0 && index < size ? value[index] : Undefined();
}

Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const std::vector<Value> items = ItemsOf(value);
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is_null() ? 1 : IntegerOf(step);
  if (stride == 0) Refuse("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool low) {
    if (given.is_null()) return low ? lowest : lowest + size;
    return std::clamp(IntegerOf(given) + (IntegerOf(given) < 0 ? size : 0), lowest, lowest + size);
  };
  Value chosen = Value::array();
  for (int64_t i = bound(start, stride > 0), end = bound(stop, stride < 0); stride > 0 ? i < end : i > end; i += stride)
    chosen.push_back(items[i]);
  return value.is_string() ? Filter("join", chosen, {}) : chosen;
}

Value Operate(const std::string& operation, const Value& a, const Value& b) {
  if (operation == "==" || operation == "!=") {
    const bool mixed = (a.is_boolean() && b.is_number_integer()) || (b.is_boolean() && a.is_number_integer());
    return (mixed ? IntegerOf(a) == IntegerOf(b) : (a.is_discarded() && b.is_discarded()) || a == b) ==
           (operation == "==");
  }
  if (operation == "~") return Show(a) + Show(b);
  if (operation == "in")
    return b.is_string() ? absl::StrContains(TextOf(b), TextOf(a)) : std::ranges::count(ItemsOf(b), a) > 0;
  if (operation == "+" && a.is_string() && b.is_string()) return TextOf(a) + TextOf(b);
  if (operation == "+" && a.is_array() && b.is_array()) {
    Value joined = a;
    joined.insert(joined.end(), b.begin(), b.end());
    return joined;
  }
  if (!a.is_number_integer() || !b.is_number_integer()) {
    const auto kind = [](const Value& value) { return value.is_discarded() ? "undefined" : value.type_name(); };
    Refuse(std::string("unsupported operand types: ") + kind(a) + " " + operation + " " + kind(b));
  }
  if (operation[0] == '<') return operation == "<" ? a < b : a <= b;
  if (operation[0] == '>') return operation == ">" ? a > b : a >= b;
  return Arithmetic(operation, IntegerOf(a), IntegerOf(b));
}

bool Test(const std::string& name, const Value& value, const Arguments& arguments) {
  if (name == "defined" || name == "undefined") return value.is_discarded() == (name == "undefined");
  if (name == "none") return value.is_null();
  if (name == "string") return value.is_string();
  if (name == "mapping") return value.is_object();
  if (name == "number") return value.is_number() || value.is_boolean();
  if (name == "iterable" || name == "sequence")
    return value.is_structured() || value.is_string() || value.is_discarded();
  if (name == "true" || name == "false") return value == (name == "true");
  if (name == "equalto" || name == "eq" || name == "==") return Operate("==", value, arguments.Get(0, "")).get<bool>();
  Refuse("the test " + name + " is not supported");
}

Value Filter(const std::string& name, const Value& value, const Arguments& arguments) {
  if (name == "trim") return Strip(Show(value), arguments.Get(0, "chars"), true, true);
  if (name == "string" || name == "safe") return Show(value);
  if (name == "length" || name == "count")
    return value.is_structured() ? std::ssize(value) : std::ssize(ItemsOf(value));
  if (name == "list") return ItemsOf(value);
  if (name == "items") return Pairs(value);
  if (name == "first" || name == "last") return Subscript(ItemsOf(value), name == "first" ? 0 : -1);
  if (name == "default")
    return value.is_discarded() || (IsTrue(arguments.Get(1, "boolean")) && !IsTrue(value)) ? arguments.Get(0, "", "")
                                                                                           : value;
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr")
    return Select(name, value, arguments);
  if (name == "join") {
    return absl::StrJoin(ItemsOf(value), Show(arguments.Get(0, "d", "")),
                         [](std::string* out, const Value& item) { *out += Show(item); });
  }
  if (name == "tojson" && arguments.listed.empty() && arguments.named.size() == arguments.named.count("indent")) {
    const Value indent = arguments.Get(0, "indent");
    return indent.is_null() ? OneLine(value) : value.dump(std::clamp<int>(indent, 0, 64));
  }
  Refuse("the filter " + name + " is not supported in this form");
}

Value CallMethod(const std::string& name, const Value& value, const Arguments& arguments) {
  if (name == "items") return Pairs(value);
  const Value first = arguments.Get(0, "");
  if (name == "get" && value.is_object()) return value.value(TextOf(first), arguments.Get(1, ""));
  if (!value.is_string()) Refuse("the method " + name + " is not supported on " + value.type_name());
  const std::string& text = TextOf(value);
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return Strip(text, first, name != "rstrip", name != "lstrip");
  if (arguments.listed.size() == 1 && name == "startswith") return text.starts_with(TextOf(first));
  if (arguments.listed.size() == 1 && name == "endswith") return text.ends_with(TextOf(first));
  if (arguments.listed.size() == 1 && name == "split")
    return std::vector<std::string>(absl::StrSplit(text, TextOf(first)));
  if (arguments.listed.size() == 2 && name == "replace")
    return absl::StrReplaceAll(text, {{TextOf(first), TextOf(arguments.listed[1])}});
  Refuse("the method " + name + " is not supported in this form");
}

Value CallFunction(const std::string& name, const Arguments& arguments) {
  if (name == "raise_exception") Refuse(Show(arguments.Get(0, "")));
  if (name == "namespace") return arguments.named;
  if (name == "strftime_now") return absl::FormatTime(TextOf(arguments.Get(0, "")), absl::Now(), absl::LocalTimeZone());
  if (name != "range") Refuse("the function " + name + " is not supported");
  const bool from_zero = arguments.listed.size() < 2;
  const int64_t stop = IntegerOf(arguments.Get(from_zero ? 0 : 1, ""));
  const int64_t step = IntegerOf(arguments.Get(2, "", 1));
  Value numbers = Value::array();
  for (int64_t i = from_zero ? 0 : IntegerOf(arguments.listed[0]); step > 0 ? i < stop : i > stop; i += step) {
    if (std::ssize(numbers) == kLongestRange) Refuse("a range is too long");
    numbers.push_back(i);
  }
  return numbers;
}

}  // namespace sluice::jinja
