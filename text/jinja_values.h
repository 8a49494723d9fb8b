// The operators, filters, tests and functions of Jinja expressions, with Python's semantics. The functions throw
// std::runtime_error, or Json's own exceptions, for what Python would reject or we do not implement.

#ifndef SLUICE_TEXT_JINJA_VALUES_H_
#define SLUICE_TEXT_JINJA_VALUES_H_

#include <map>
#include <string>
#include <vector>

#include "sluice/base/json.h"

namespace sluice::jinja {

using Value = OrderedJson;

inline Value Undefined() { return Value(Value::value_t::discarded); }

struct Arguments {
  // Returns the positional argument at index `place`, or else the keyword argument `name`, or else `otherwise`.
  Value Get(size_t place, const std::string& name, const Value& otherwise = nullptr) const;

  std::vector<Value> listed;
  std::map<std::string, Value> named;
};

// Throws std::runtime_error with `message`.
[[noreturn]] void Refuse(const std::string& message);

bool IsTrue(const Value& value);
// Converts a value to text, as {{ value }} prints it. Throws for a list or a mapping.
std::string Show(const Value& value);
// Returns the items that a for loop over `value` visits: a list's elements, a mapping's keys or a string's characters.
std::vector<Value> ItemsOf(const Value& value);
Value Subscript(const Value& value, const Value& key);
// Returns value[start:stop:step]. Each of `start`, `stop` and `step` may be null.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);
// Applies a binary operator: one of + - ~ * // % == != < <= > >= and in.
Value Operate(const std::string& operation, const Value& a, const Value& b);

// Test() evaluates `value is name(arguments)`, and Filter() evaluates `value | name(arguments)`.
bool Test(const std::string& name, const Value& value, const Arguments& arguments);
Value Filter(const std::string& name, const Value& value, const Arguments& arguments);
Value CallMethod(const std::string& name, const Value& value, const Arguments& arguments);
Value CallFunction(const std::string& name, const Arguments& arguments);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_VALUES_H_
