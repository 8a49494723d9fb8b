// The operators of Jinja expressions, and the attributes and methods of its values.

#ifndef SLUICE_TEXT_JINJA_OPERATORS_H_
#define SLUICE_TEXT_JINJA_OPERATORS_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kGreater,
  kAtLeast,
  kIn,
  kNotIn,
};

// Returns the operator that is written as `symbol`, such as "<=" or "not in".
std::optional<Operator> OperatorNamed(std::string_view symbol);
Value Operate(Operator operation, const Value& a, const Value& b);
// Compares two numbers, strings or lists.
bool Less(const Value& a, const Value& b);

// Attribute() evaluates `value.name`, and Subscript() evaluates `value[key]`. They differ for a mapping with a key such
// as "items", where the first finds the method and the second the key.
Value Attribute(const Value& value, std::string_view name);
Value Subscript(const Value& value, const Value& key);
// Returns value[start:stop:step]. Each of `start`, `stop` and `step` may be none.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);

Value Call(const Value& function, const Arguments& arguments);
// Evaluates `value.name(arguments)`.
Value CallMethod(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_OPERATORS_H_
