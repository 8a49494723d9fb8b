#include "sluice/text/jinja/filters.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "sluice/text/jinja/operators.h"
#include "sluice/text/jinja/printing.h"
#include "sluice/text/jinja/strings.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

using enum List::Kind;

// Follows an attribute such as "function.name". If `path` is none, returns the value itself.
Value Follow(Value value, const Value& path) {
  if (path.text() == nullptr) return path.is_none() ? value : Subscript(value, path);
  for (const std::string_view part : absl::StrSplit(path.String(), '.')) {
    int64_t index = 0;
    value = Subscript(value, absl::SimpleAtoi(part, &index) ? Value(index) : Value(Text(part)));
  }
  return value;
}

List ListOf(const Value& value, List::Kind kind = kList) {
  const Value items = value.Items();
  List list{kind};
  for (const Value& item : items.list()->items) list.Add(item);
  return list;
}

// Jinja's lazy filters take none for an empty list.
List Lazily(const Value& value) { return value.IsTrue() ? ListOf(value, kGenerator) : List{kGenerator}; }

template <bool kKeeps, bool kByAttribute>
Value Select(const Value& value, const Arguments& arguments) {
  const Value test = arguments.Get(kByAttribute ? 1 : 0, "");
  const Arguments rest = arguments.After(kByAttribute ? 2 : 1);
  List list = Lazily(value);
  std::erase_if(list.items, [&](const Value& item) {
    const Value judged = kByAttribute ? Follow(item, arguments.Get(0, "")) : item;
    return (test.is_none() ? judged.IsTrue() : Test(test.String(), judged, rest)) != kKeeps;
  });
  return list;
}

Value Map(const Value& value, const Arguments& arguments) {
  // Bounds the recursion of a map filter that is told to apply a map filter.
  if (arguments.listed.size() > 16) Refuse("the filter map has too many arguments");
  List mapped{kGenerator};
  for (const List list = Lazily(value); const Value& item : list.items) {
    const Value result = arguments.listed.empty() ? Follow(item, arguments.Get(0, "attribute"))
                                                  : Filter(arguments.listed[0].String(), item, arguments.After(1));
    mapped.Add(result.is_undefined() && arguments.listed.empty() ? arguments.Get(0, "default", result) : result);
  }
  return mapped;
}

// What sort, unique, min and max compare.
Value KeyOf(const Value& item, const Value& case_sensitive, const Value& attribute) {
  const Value key = Follow(item, attribute);
  return key.text() == nullptr || case_sensitive.IsTrue() ? key : CallMethod("lower", key, {});
}

Value Sorted(const Value& value, bool reverse, const Value& case_sensitive, const Value& attribute) {
  List list = ListOf(value);
  std::ranges::stable_sort(list.items, [&](const Value& a, const Value& b) {
    return Less(KeyOf(reverse ? b : a, case_sensitive, attribute), KeyOf(reverse ? a : b, case_sensitive, attribute));
  });
  return list;
}

template <bool kLargest>
Value Extreme(const Value& value, const Arguments& arguments) {
  return Subscript(Sorted(value, kLargest, arguments.Get(0, "case_sensitive"), arguments.Get(1, "attribute")), 0);
}

Value Unique(const Value& value, const Arguments& arguments) {
  Dict seen;
  List list = Lazily(value);
  std::erase_if(list.items, [&](const Value& item) {
    const size_t before = seen.items.size();
    seen.Set(KeyOf(item, arguments.Get(0, "case_sensitive"), arguments.Get(1, "attribute")), true);
    return seen.items.size() == before;
  });
  return list;
}

Value Length(const Value& value, const Arguments& /*arguments*/) {
  if (value.text() == nullptr) return std::ssize(value.Items().list()->items);
  SpendOnBytes(value.String().size());
  return static_cast<int64_t>(CountCharacters(value.String()));
}

Value Default(const Value& value, const Arguments& arguments) {
  const bool missing = value.is_undefined() || (arguments.Get(1, "boolean").IsTrue() && !value.IsTrue());
  return missing ? arguments.Get(0, "default_value", "") : value;
}

Value Join(const Value& value, const Arguments& arguments) {
  List parts = ListOf(value);
  for (Value& part : parts.items) part = Follow(part, arguments.Get(1, "attribute"));
  return CallMethod("join", Printed(arguments.Get(0, "d", "")), {{std::move(parts)}});
}

Value Indent(const Value& value, const Arguments& arguments) {
  const Value width = arguments.Get(0, "width", 4);
  const Value indent = width.is_integer() ? Operate(Operator::kMultiply, " ", width) : width;
  const Value lines = CallMethod("splitlines", Operate(Operator::kAdd, value, "\n"), {});
  Text text;
  for (const Value& line : lines.list()->items) {
    const bool first = &line == lines.list()->items.data();
    if (!first) text.Append("\n");
    if (first ? arguments.Get(1, "first").IsTrue() : line.IsTrue() || arguments.Get(2, "blank").IsTrue())
      Print(indent, text);
    Print(line, text);
  }
  return text;
}

template <bool kWhole>
Value ToNumber(const Value& value, const Arguments& arguments) {
  double number = value.is_number() ? value.Number() : 0;
  if (value.text() != nullptr) SpendOnBytes(value.String().size());
  if (!value.is_number() && (value.text() == nullptr || !absl::SimpleAtod(value.String(), &number)))
    return arguments.Get(0, "default", kWhole ? Value(0) : Value(0.0));
  if (kWhole && !(std::abs(number) < 0x1p52)) Refuse("an integer is beyond 52 bits");
  return kWhole ? Value(static_cast<int64_t>(number)) : Value(number);
}

Value Sum(const Value& value, const Arguments& arguments) {
  Value sum = arguments.Get(1, "start", 0);
  for (const List list = ListOf(value); const Value& item : list.items)
    sum = Operate(Operator::kAdd, sum, Follow(item, arguments.Get(0, "attribute")));
  return sum;
}

Value Escape(const Value& value, const Arguments& /*arguments*/) { return EscapeHtml(*Printed(value).text()); }

Value Safe(const Value& value, const Arguments& /*arguments*/) {
  Text text;
  Print(value, text);
  text.is_markup = true;
  return text;
}

using FilterFunction = Value (*)(const Value& value, const Arguments& arguments);

const absl::flat_hash_map<std::string_view, FilterFunction>& Filters() {
  using V = const Value&;
  using A = const Arguments&;
  static const absl::flat_hash_map<std::string_view, FilterFunction> kFilters = {
      {"abs", [](V value, A) { return Less(value, 0) ? Operate(Operator::kSubtract, 0, value) : value; }},
      {"count", Length},
      {"d", Default},
      {"default", Default},
      {"dictsort",
       [](V value, A given) {
         return Sorted(CallMethod("items", value, {}), given.Get(2, "reverse").IsTrue(), given.Get(0, "case_sensitive"),
                       given.Get(1, "by", "key").String() == "key" ? 0 : 1);
       }},
      {"e", Escape},
      {"escape", Escape},
      {"first", [](V value, A) { return Subscript(value.Items(), 0); }},
      {"float", ToNumber<false>},
      {"format",
       [](V value, A given) -> Value { return FormatWithPercent(*Printed(value).text(), List{kTuple, given.listed}); }},
      {"indent", Indent},
      {"int", ToNumber<true>},
      {"items",
       [](V value, A) -> Value { return Lazily(value.is_undefined() ? value : CallMethod("items", value, {})); }},
      {"join", Join},
      {"last", [](V value, A) { return Subscript(value.Items(), -1); }},
      {"length", Length},
      {"list", [](V value, A) -> Value { return ListOf(value); }},
      {"map", Map},
      {"max", Extreme<true>},
      {"min", Extreme<false>},
      {"reject", Select<false, false>},
      {"rejectattr", Select<false, true>},
      {"reverse",
       [](V value, A) {
         return Slice(value.text() != nullptr ? value : ListOf(value, kGenerator), nullptr, nullptr, -1);
       }},
      {"safe", Safe},
      {"select", Select<true, false>},
      {"selectattr", Select<true, true>},
      {"sort",
       [](V value, A given) {
         return Sorted(value, given.Get(0, "reverse").IsTrue(), given.Get(1, "case_sensitive"),
                       given.Get(2, "attribute"));
       }},
      {"string", [](V value, A) { return Printed(value); }},
      {"sum", Sum},
      {"tojson", [](V value, A given) -> Value { return ToJson(value, given); }},
      {"trim", [](V value, A given) { return CallMethod("strip", Printed(value), {{given.Get(0, "chars")}}); }},
      {"unique", Unique},
  };
  return kFilters;
}

}  // namespace

Value Filter(std::string_view name, const Value& value, const Arguments& arguments) {
  Spend(2);
  if (const auto found = Filters().find(name); found != Filters().end()) return found->second(value, arguments);
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title" || name == "replace")
    return CallMethod(name, Printed(value), arguments);
  Refuse(absl::StrCat("the filter ", name, " is not supported"));
}

bool Test(std::string_view name, const Value& value, const Arguments& arguments) {
  Spend(2);
  if (name == "defined" || name == "undefined") return value.is_undefined() == (name == "undefined");
  if (name == "none") return value.is_none();
  if (name == "string") return value.text() != nullptr;
  if (name == "mapping") return value.dict() != nullptr;
  if (name == "iterable" || name == "sequence") {
    if (value.list() != nullptr) return name == "iterable" || value.list()->kind != kGenerator;
    return value.text() != nullptr || value.dict() != nullptr || value.is_undefined();
  }
  if (name == "true" || name == "false") return value.is_bool() && value.IsTrue() == (name == "true");
  if (name == "boolean") return value.is_bool();
  if (name == "number") return value.is_number();
  if (name == "integer") return value.is_integer() && !value.is_bool();
  if (name == "float") return value.is_float();
  if (name == "callable") return value.function() != nullptr || value.is_undefined();
  const Value other = arguments.Get(0, "");
  if (name == "odd" || name == "even" || name == "divisibleby")
    return Equal(Operate(Operator::kModulo, value, name == "divisibleby" ? other : 2), name == "odd" ? 1 : 0);
  if (name == "sameas" && (other.is_bool() || other.is_none()))
    return value.is_bool() == other.is_bool() && Equal(value, other);
  static const absl::flat_hash_map<std::string_view, std::string_view> kSymbols = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"}, {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}};
  const std::optional<Operator> operation = OperatorNamed(kSymbols.contains(name) ? kSymbols.at(name) : name);
  if (!operation) Refuse(absl::StrCat("the test ", name, " is not supported"));
  return Operate(*operation, value, other).IsTrue();
}

}  // namespace sluice::jinja
