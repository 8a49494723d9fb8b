#include "sluice/text/jinja/value.h"

#include <algorithm>
#include <array>

#include "sluice/text/unicode.h"

namespace sluice::jinja {
namespace {

constexpr int kMaxDepth = 100;
constexpr size_t kLargestUnindexed = 16;

int Holding(int depth, const Value& item) {
  if (item.depth() >= kMaxDepth) Refuse("a value is nested too deeply");
  return std::max(depth, item.depth() + 1);
}

}  // namespace

Value::Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}
Value::Value(Loop loop) : data_(std::make_shared<const Loop>(std::move(loop))) {}

int64_t Value::Integer() const {
  if (!is_integer()) Refuse("expected an integer, not " + TypeName());
  return is_bool() ? static_cast<int64_t>(std::get<bool>(data_)) : std::get<int64_t>(data_);
}

double Value::Number() const { return is_float() ? std::get<double>(data_) : static_cast<double>(Integer()); }

const std::string& Value::String() const {
  if (text() == nullptr) Refuse("expected a string, not " + TypeName());
  return text()->bytes();
}

bool Value::IsTrue() const {
  if (is_number()) return Number() != 0;
  if (text() != nullptr) return !String().empty();
  if (list() != nullptr) return list()->kind == List::Kind::kGenerator || !list()->items.empty();
  return dict() != nullptr ? !dict()->items.empty() : !is_undefined() && !is_none();
}

std::string Value::TypeName() const {
  return std::array{"undefined", "none",    "boolean", "integer",   "float",   "string",
                    "list",      "mapping", "loop",    "namespace", "function"}[data_.index()];
}

Value Value::Items() const {
  if (list() != nullptr) return *this;
  List items;
  if (text() != nullptr) {
    for (size_t place = 0; place < String().size();) {
      const size_t begin = std::exchange(place, NextCharacter(String(), place));
      items.Add(text()->Part(begin, place));
    }
  } else if (dict() != nullptr) {
    for (const auto& [key, value] : dict()->items) items.Add(key);
  } else if (!is_undefined()) {
    Refuse("cannot iterate over " + TypeName());
  }
  return items;
}

int Value::depth() const {
  return list() != nullptr   ? list()->depth
         : dict() != nullptr ? dict()->depth
         : loop() != nullptr ? loop()->items.depth() + 1
                             : 0;
}

void List::Add(Value item) {
  Spend();
  charge.Add(sizeof(Value));
  depth = Holding(depth, item);
  items.push_back(std::move(item));
}

void Dict::Set(Value key, Value value) {
  depth = Holding(Holding(depth, key), value);
  if (const Value* found = Find(key)) {
    *const_cast<Value*>(found) = std::move(value);
    return;
  }
  charge.Add(4 * sizeof(Value));
  items.emplace_back(std::move(key), std::move(value));
  if (items.size() <= kLargestUnindexed) return;
  for (size_t i = items.size() == kLargestUnindexed + 1 ? 0 : items.size() - 1; i < items.size(); ++i) {
    if (items[i].first.text() != nullptr) index[items[i].first.String()] = i;
  }
}

const Value* Dict::Find(const Value& key) const {
  if (key.text() != nullptr) return Find(std::string_view(key.String()));
  const auto found = std::ranges::find_if(items, [&](const auto& item) { return Equal(item.first, key); });
  return found == items.end() ? nullptr : &found->second;
}

const Value* Dict::Find(std::string_view key) const {
  SpendOnBytes(key.size());
  if (items.size() > kLargestUnindexed) {
    const auto found = index.find(key);
    return found == index.end() ? nullptr : &items[found->second].second;
  }
  for (const auto& [name, value] : items) {
    if (name.text() != nullptr && name.text()->bytes() == key) return &value;
  }
  return nullptr;
}

Value Arguments::Get(size_t place, std::string_view name, const Value& otherwise) const {
  if (place < listed.size()) return listed[place];
  const auto found = std::ranges::find(named, name, &std::pair<std::string, Value>::first);
  return found == named.end() ? otherwise : found->second;
}

Arguments Arguments::After(size_t count) const {
  return {{listed.begin() + static_cast<int64_t>(std::min(count, listed.size())), listed.end()}, named};
}

Value Tuple(std::initializer_list<Value> items) {
  List tuple{List::Kind::kTuple};
  for (const Value& item : items) tuple.Add(item);
  return tuple;
}

bool Equal(const Value& a, const Value& b) {
  Spend();
  if (a.text() != nullptr && b.text() != nullptr) {
    SpendOnBytes(std::min(a.String().size(), b.String().size()));
    return a.String() == b.String();
  }
  if (a.is_integer() && b.is_integer()) return a.Integer() == b.Integer();
  if (a.is_number() && b.is_number()) return a.Number() == b.Number();
  if (a.list() != nullptr && b.list() != nullptr)
    return a.list()->kind == b.list()->kind && std::ranges::equal(a.list()->items, b.list()->items, Equal);
  if (a.dict() != nullptr && b.dict() != nullptr) {
    return a.dict()->items.size() == b.dict()->items.size() &&
           std::ranges::all_of(a.dict()->items, [&](const auto& item) {
             const Value* other = b.dict()->Find(item.first);
             return other != nullptr && Equal(item.second, *other);
           });
  }
  return (a.is_undefined() && b.is_undefined()) || (a.is_none() && b.is_none()) ||
         (a.fields() != nullptr && a.fields() == b.fields());
}

Value FromJson(const OrderedJson& json, const std::function<void(Text&, bool)>& attribute) {
  const auto text_of = [&](const std::string& bytes, bool is_key) {
    Text text(bytes);
    if (attribute) attribute(text, is_key);
    return text;
  };
  if (json.is_string()) return text_of(json.get_ref<const std::string&>(), false);
  if (json.is_array()) {
    List list;
    for (const OrderedJson& item : json) list.Add(FromJson(item, attribute));
    return list;
  }
  if (json.is_object()) {
    Dict dict;
    for (const auto& [key, item] : json.get_ref<const OrderedJson::object_t&>()) {
      Value name = text_of(key, true);
      dict.Set(std::move(name), FromJson(item, attribute));
    }
    return dict;
  }
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) Refuse("an integer is beyond 64 bits");
  if (json.is_number()) return json.is_number_float() ? Value(json.get<double>()) : Value(json.get<int64_t>());
  return json.is_boolean() ? Value(json.get<bool>()) : Value(nullptr);
}

}  // namespace sluice::jinja
