// The values of Jinja expressions, which behave as Python's do. All but a namespace are immutable, and copies share
// their contents.

#ifndef SLUICE_TEXT_JINJA_VALUE_H_
#define SLUICE_TEXT_JINJA_VALUE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "sluice/base/json.h"
#include "sluice/text/jinja/text.h"

namespace sluice::jinja {

class Value;
struct Arguments;
struct Dict;
struct List;
struct Loop;
struct Undefined {};
// A macro or a built-in function.
using Function = std::function<Value(const Arguments&)>;

class Value {
 public:
  // NOLINTBEGIN(google-explicit-constructor): these mirror the literals of the language.
  Value() = default;
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool value) : data_(value) {}
  Value(int value) : data_(int64_t{value}) {}
  Value(int64_t value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(const char* text) : Value(Text(text)) {}
  Value(Text text) : data_(std::make_shared<const Text>(std::move(text))) {}
  Value(List list);
  Value(Dict dict);
  Value(Loop loop);
  // A namespace and a function belong to the rendering, which lets them refer to themselves.
  Value(Dict* fields) : data_(fields) {}
  Value(const Function* function) : data_(function) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_undefined() const { return std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(data_); }
  bool is_bool() const { return std::holds_alternative<bool>(data_); }
  bool is_float() const { return std::holds_alternative<double>(data_); }
  // As in Python, a boolean is an integer too.
  bool is_integer() const { return is_bool() || std::holds_alternative<int64_t>(data_); }
  bool is_number() const { return is_integer() || is_float(); }

  // Each of these returns null for a value of another type.
  const Text* text() const { return Shared<Text>(); }
  const List* list() const { return Shared<List>(); }
  const Dict* dict() const { return Shared<Dict>(); }
  const Loop* loop() const { return Shared<Loop>(); }
  Dict* fields() const { return std::holds_alternative<Dict*>(data_) ? std::get<Dict*>(data_) : nullptr; }
  const Function* function() const {
    return std::holds_alternative<const Function*>(data_) ? std::get<const Function*>(data_) : nullptr;
  }

  // Each of these refuses a value of another type.
  int64_t Integer() const;
  double Number() const;
  const std::string& String() const;

  bool IsTrue() const;
  std::string TypeName() const;
  // Returns what a for loop visits, as a list: a list's elements, a mapping's keys or a string's characters.
  Value Items() const;
  // How deeply containers are nested. It is limited, so that recursion over a value is too.
  int depth() const;

 private:
  template <typename T>
  const T* Shared() const {
    const auto* held = std::get_if<std::shared_ptr<const T>>(&data_);
    return held == nullptr ? nullptr : held->get();
  }

  std::variant<Undefined, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, std::shared_ptr<const Loop>, Dict*,
               const Function*>
      data_;
};

struct List {
  // A generator is what filters such as map and select return. It is true even if it is empty.
  enum class Kind : uint8_t { kList, kTuple, kGenerator };

  void Add(Value item);

  Kind kind = Kind::kList;
  std::vector<Value> items;
  int depth = 1;
  Charge charge{sizeof(List)};
};

// A mapping that keeps its keys in the order of their insertion.
struct Dict {
  void Set(Value key, Value value);
  // Returns null if the key is absent.
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;

  std::vector<std::pair<Value, Value>> items;
  // The places of the keys that are strings, kept only for a large mapping.
  absl::flat_hash_map<std::string_view, size_t> index;
  int depth = 1;
  Charge charge{sizeof(Dict)};
};

// The variable `loop`.
struct Loop {
  Value items;
  int64_t index;
};

struct Arguments {
  // Returns the positional argument at index `place`, or else the keyword argument `name`, or else `otherwise`.
  Value Get(size_t place, std::string_view name, const Value& otherwise = nullptr) const;
  // Returns the arguments without the first `count` positional ones.
  Arguments After(size_t count) const;

  std::vector<Value> listed;
  std::vector<std::pair<std::string, Value>> named;
};

Value Tuple(std::initializer_list<Value> items);
bool Equal(const Value& a, const Value& b);

// Converts JSON. `attribute` is called with each string, and says whether it is a key, so that it can mark its source.
Value FromJson(const OrderedJson& json, const std::function<void(Text& text, bool is_key)>& attribute = nullptr);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_VALUE_H_
