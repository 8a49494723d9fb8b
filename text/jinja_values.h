// What a template's expressions do with values, as Python would. Everything throws std::runtime_error, or Json's own
// exceptions, for what Python would refuse or we do not implement.

#ifndef SLUICE_TEXT_JINJA_VALUES_H_
#define SLUICE_TEXT_JINJA_VALUES_H_

#include <map>
#include <string>
#include <vector>

#include "sluice/base/json.h"

namespace sluice::jinja {

using Value = OrderedJson;

inline Value Undefined() {
  return Value(Value::value_t::discarded);
}  // NOLINT(modernize-return-braced-init-list): a list.

struct Arguments {
  // The one at that place or of that name.
  Value Get(size_t place, const std::string& name, const Value& otherwise = nullptr) const;

  std::vector<Value> listed;
  std::map<std::string, Value> named;
};

[[noreturn]] void Refuse(const std::string& message);

bool IsTrue(const Value& value);
std::string Show(const Value& value);
// What a loop over it gives.
std::vector<Value> ItemsOf(const Value& value);
Value Subscript(const Value& value, const Value& key);
// The bounds may be null.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);
// For + - ~ * // % == != < <= > >= and in.
Value Operate(const std::string& operation, const Value& a, const Value& b);

bool Test(const std::string& name, const Value& value, const Arguments& arguments);
Value Filter(const std::string& name, const Value& value, const Arguments& arguments);
Value CallMethod(const std::string& name, const Value& value, const Arguments& arguments);
Value CallFunction(const std::string& name, const Arguments& arguments);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_VALUES_H_
