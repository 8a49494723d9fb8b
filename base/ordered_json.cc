#include "sluice/base/ordered_json.h"

#include <cmath>
#include <cstring>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr int64_t kMaxValues = 1'000'000;

// Builds a value from the parser's events. The library's own builder searches an object for each key that it adds,
// which takes quadratic time.
class Builder final : public nlohmann::json_sax<OrderedJson> {
 public:
  explicit Builder(bool packs_integers) : packs_integers_(packs_integers) {}

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Pack(value) || Add(value); }
  bool number_unsigned(uint64_t value) override { return Pack(value) || Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(OrderedJson::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(/*packs=*/false); }
  bool start_array(size_t /*size*/) override {
    return Open(packs_integers_ && open_.size() == 1 && !open_[0].keys.empty());
  }
  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() override {
    Level level = Close();
    return Add(level.packed.empty() ? OrderedJson(std::move(level.values))
                                    : OrderedJson::binary(std::move(level.packed)));
  }

  bool end_object() override {
    Level level = Close();
    OrderedJson::object_t object;
    object.reserve(level.keys.size());
    absl::flat_hash_map<std::string_view, size_t> places;
    for (size_t i = 0; i < level.keys.size(); ++i) {
      const auto [place, fresh] = places.try_emplace(level.keys[i], object.size());
      if (fresh) object.emplace_back(level.keys[i], nullptr);
      object.data()[place->second].second = std::move(level.values[i]);
    }
    return Add(std::move(object));
  }

  bool parse_error(size_t /*place*/, const std::string& /*token*/, const OrderedJson::exception& error) override {
    // The library's messages start with an identifier in brackets.
    const std::string_view cause = error.what();
    return Refuse(absl::StrCat("not valid JSON: ", cause.substr(cause.find(' ') + 1, 200)));
  }

  absl::StatusOr<OrderedJson> Take() { return std::move(result_); }

 private:
  // A list or an object that has not ended yet.
  struct Level {
    bool packs;
    std::vector<uint8_t> packed;
    std::vector<std::string> keys;
    OrderedJson::array_t values;
  };

  bool Refuse(std::string_view cause) {
    result_ = BadInput(cause);
    return false;
  }

  bool Open(bool packs) {
    open_.push_back({packs});
    return open_.size() <= kMaxDepth || Refuse("not valid JSON: nested too deeply");
  }

  Level Close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  template <typename Integer>
  bool Pack(Integer value) {
    if (open_.empty() || !open_.back().packs || !std::in_range<int32_t>(value)) return false;
    const auto narrow = static_cast<int32_t>(value);
    const auto* bytes = reinterpret_cast<const uint8_t*>(&narrow);
    open_.back().packed.insert(open_.back().packed.end(), bytes, bytes + sizeof(narrow));
    return true;
  }

  bool Add(OrderedJson value) {
    if (open_.empty()) {
      result_ = std::move(value);
      return true;
    }
    Level& level = open_.back();
    values_ += 1 + std::ssize(level.packed) / 4;
    if (values_ > kMaxValues) return Refuse("holds more than the limit of a million values");
    if (std::exchange(level.packs, false) && !level.packed.empty())
      level.values = OrderedJson(
          IntegersOf(OrderedJson::binary(std::exchange(level.packed, {}))).value_or(std::vector<int32_t>()));
    level.values.push_back(std::move(value));
    return true;
  }

  const bool packs_integers_;
  std::vector<Level> open_;
  int64_t values_ = 0;
  absl::StatusOr<OrderedJson> result_;
};

}  // namespace

absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text, bool packs_integers) {
  Builder builder(packs_integers);
  OrderedJson::sax_parse(text, &builder);
  return builder.Take();
}

std::optional<std::vector<int32_t>> IntegersOf(const OrderedJson& list) {
  std::vector<int32_t> numbers;
  if (list.is_binary()) {
    numbers.resize(list.get_binary().size() / sizeof(int32_t));
    std::memcpy(numbers.data(), list.get_binary().data(), list.get_binary().size());
    return numbers;
  }
  if (!list.is_array()) return std::nullopt;
  for (const OrderedJson& item : list) {
    const double number = item.is_boolean()  ? static_cast<double>(item.get<bool>())
                          : item.is_number() ? item.get<double>()
                                             : NAN;
    if (number != std::floor(number) || std::abs(number) > INT32_MAX) return std::nullopt;
    numbers.push_back(static_cast<int32_t>(number));
  }
  return numbers;
}

const OrderedJson& At(const OrderedJson& json, std::string_view key) {
  static const OrderedJson kNull;
  const auto found = json.find(key);
  return found == json.end() ? kNull : *found;
}

}  // namespace sluice
