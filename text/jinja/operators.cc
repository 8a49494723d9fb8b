#include "sluice/text/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "sluice/text/jinja/printing.h"
#include "sluice/text/jinja/strings.h"
#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

using enum Operator;

constexpr std::array<std::string_view, 16> kSymbols = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                                       "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};

[[noreturn]] void RefuseTypes(Operator operation, const Value& a, const Value& b) {
  Refuse(absl::StrCat("unsupported operand types: ", a.TypeName(), " ", kSymbols[static_cast<int>(operation)], " ",
                      b.TypeName()));
}

Value Arithmetic(Operator operation, const Value& a, const Value& b) {
  const double x = a.Number();
  const double y = b.Number();
  if (y == 0 && operation >= kDivide && operation <= kModulo) Refuse("division by zero");
  const double real = operation == kAdd           ? x + y
                      : operation == kSubtract    ? x - y
                      : operation == kMultiply    ? x * y
                      : operation == kDivide      ? x / y
                      : operation == kFloorDivide ? std::floor(x / y)
                      : operation == kModulo      ? x - y * std::floor(x / y)
                                                  : std::pow(x, y);
  if (a.is_float() || b.is_float() || operation == kDivide || (operation == kPower && y < 0)) return real;
  // Up to this size, arithmetic on doubles is exact.
  if (std::max({std::abs(x), std::abs(y), std::abs(real)}) >= 0x1p52) Refuse("an integer is beyond 52 bits");
  return static_cast<int64_t>(real);
}

Text Concatenate(const Value& a, const Value& b) {
  Text joined;
  Print(a, joined);
  Print(b, joined);
  return joined;
}

Value Add(const Value& a, const Value& b) {
  if (a.text() != nullptr && b.text() != nullptr) {
    if (!a.text()->is_markup && !b.text()->is_markup) return Concatenate(a, b);
    Text markup = EscapeHtml(*a.text());
    markup.Append(EscapeHtml(*b.text()));
    return markup;
  }
  if (a.list() == nullptr || b.list() == nullptr) RefuseTypes(kAdd, a, b);
  List joined{a.list()->kind};
  for (const Value& part : {a, b}) {
    for (const Value& item : part.list()->items) joined.Add(item);
  }
  return joined;
}

Value Repeat(const Value& value, int64_t times) {
  Text text;
  List list;
  for (int64_t i = 0; i < times; ++i) {
    Spend();
    if (value.text() != nullptr) {
      text.Append(*value.text());
    } else {
      for (const Value& item : value.list()->items) list.Add(item);
    }
  }
  return value.text() != nullptr ? Value(std::move(text)) : Value(std::move(list));
}

bool Contains(const Value& whole, const Value& part) {
  if (whole.text() != nullptr) return Search(whole.String(), part.String()) != std::string_view::npos;
  if (whole.dict() != nullptr) return whole.dict()->Find(part) != nullptr;
  const Value items = whole.Items();
  return std::ranges::any_of(items.list()->items, [&](const Value& item) { return Equal(item, part); });
}

bool IsMappingMethod(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

Value UncalledMethod() {
  static const Function kMethod = [](const Arguments&) -> Value {
    Refuse("a method must be called where it is named");
  };
  return &kMethod;
}

Value LoopAttribute(const Loop& loop, std::string_view name) {
  const std::vector<Value>& items = loop.items.list()->items;
  const int64_t left = std::ssize(items) - loop.index;
  if (name == "index" || name == "index0") return loop.index + (name == "index" ? 1 : 0);
  if (name == "revindex" || name == "revindex0") return left - (name == "revindex" ? 0 : 1);
  if (name == "first") return loop.index == 0;
  if (name == "last") return left == 1;
  if (name == "length") return std::ssize(items);
  if (name == "previtem") return loop.index > 0 ? items[loop.index - 1] : Value();
  if (name == "nextitem") return left > 1 ? items[loop.index + 1] : Value();
  Refuse(absl::StrCat("loop.", name, " is not supported"));
}

// Returns the byte offset of a string's character number `index`.
size_t OffsetOf(std::string_view bytes, int64_t index) {
  size_t place = 0;
  for (int64_t i = 0; i < index; ++i) place = NextCharacter(bytes, place);
  Spend(index / 8);
  return place;
}

int64_t LengthOf(const Value& sequence) {
  if (sequence.list() != nullptr) return std::ssize(sequence.list()->items);
  SpendOnBytes(sequence.String().size());
  return static_cast<int64_t>(CountCharacters(sequence.String()));
}

}  // namespace

std::optional<Operator> OperatorNamed(std::string_view symbol) {
  const auto* found = std::ranges::find(kSymbols, symbol);
  return found == kSymbols.end() ? std::nullopt : std::optional(static_cast<Operator>(found - kSymbols.begin()));
}

bool Less(const Value& a, const Value& b) {
  Spend();
  if (a.is_number() && b.is_number()) return a.Number() < b.Number();
  if (a.list() != nullptr && b.list() != nullptr)
    return std::ranges::lexicographical_compare(a.list()->items, b.list()->items, Less);
  if (a.text() == nullptr || b.text() == nullptr) RefuseTypes(kLess, a, b);
  SpendOnBytes(std::min(a.String().size(), b.String().size()));
  return a.String() < b.String();
}

Value Operate(Operator operation, const Value& a, const Value& b) {
  Spend();
  if (operation == kEqual || operation == kUnequal) return Equal(a, b) == (operation == kEqual);
  if (operation == kLess || operation == kAtLeast) return Less(a, b) == (operation == kLess);
  if (operation == kGreater || operation == kAtMost) return Less(b, a) == (operation == kGreater);
  if (operation == kIn || operation == kNotIn) return Contains(b, a) == (operation == kIn);
  if (operation == kConcatenate) return Concatenate(a, b);
  if (a.is_number() && b.is_number()) return Arithmetic(operation, a, b);
  if (operation == kAdd) return Add(a, b);
  if (operation == kModulo && a.text() != nullptr) return FormatWithPercent(*a.text(), b);
  const Value& sequence = a.is_integer() ? b : a;
  if (operation == kMultiply && (sequence.text() != nullptr || sequence.list() != nullptr))
    return Repeat(sequence, (a.is_integer() ? a : b).Integer());
  RefuseTypes(operation, a, b);
}

Value Attribute(const Value& value, std::string_view name) {
  if (value.is_undefined()) Refuse(absl::StrCat("it looks for ", name, " in something that is not defined"));
  if (value.loop() != nullptr) return LoopAttribute(*value.loop(), name);
  if (value.dict() != nullptr && IsMappingMethod(name)) return UncalledMethod();
  const Dict* dict = value.dict() != nullptr ? value.dict() : value.fields();
  const Value* found = dict == nullptr ? nullptr : dict->Find(name);
  return found == nullptr ? Value() : *found;
}

Value Subscript(const Value& value, const Value& key) {
  if (const Value* found = value.dict() == nullptr ? nullptr : value.dict()->Find(key)) return *found;
  if (key.text() != nullptr || value.is_undefined()) return Attribute(value, Printed(key).String());
  if (!key.is_integer() || (value.list() == nullptr && value.text() == nullptr)) return {};
  const int64_t size = LengthOf(value);
  const int64_t index = key.Integer() + (key.Integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return value.list() != nullptr ? value.list()->items[index] : Slice(value, index, index + 1, nullptr);
}

Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = LengthOf(value);
  const int64_t stride = step.is_none() ? 1 : std::clamp<int64_t>(step.Integer(), -size - 1, size + 1);
  if (stride == 0) Refuse("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool low) {
    if (given.is_none()) return low ? lowest : lowest + size;
    return std::clamp(given.Integer() + (given.Integer() < 0 ? size : 0), lowest, lowest + size);
  };
  const int64_t first = bound(start, stride > 0);
  const int64_t end = bound(stop, stride < 0);
  if (value.text() != nullptr && stride == 1)
    return value.text()->Part(OffsetOf(value.String(), first), OffsetOf(value.String(), std::max(first, end)));
  const Value items = value.Items();
  List chosen{items.list()->kind};
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) chosen.Add(items.list()->items[i]);
  return value.text() != nullptr ? CallStringMethod("join", Text(), {{std::move(chosen)}}) : std::move(chosen);
}

Value Call(const Value& function, const Arguments& arguments) {
  if (function.function() == nullptr) Refuse("cannot call " + function.TypeName());
  return (*function.function())(arguments);
}

Value CallMethod(std::string_view name, const Value& value, const Arguments& arguments) {
  Spend(4);
  if (value.text() != nullptr) return CallStringMethod(name, *value.text(), arguments);
  if (value.fields() != nullptr) return Call(Attribute(value, name), arguments);
  if (value.loop() != nullptr && name == "cycle" && !arguments.listed.empty())
    return arguments.listed[value.loop()->index % arguments.listed.size()];
  if (value.dict() == nullptr || !IsMappingMethod(name))
    Refuse(absl::StrCat("the method ", name, " is not supported on ", value.TypeName()));
  if (name == "get") {
    const Value* found = value.dict()->Find(arguments.Get(0, ""));
    return found == nullptr ? arguments.Get(1, "") : *found;
  }
  List view;
  for (const auto& [key, item] : value.dict()->items)
    view.Add(name == "keys" ? key : name == "values" ? item : Tuple({key, item}));
  return view;
}

}  // namespace sluice::jinja
