// Reads the keys of a config.json into fields, keeping the first error. A key that is absent leaves its field alone.

#ifndef SLUICE_MODELS_CONFIG_READER_H_
#define SLUICE_MODELS_CONFIG_READER_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {

class ConfigReader {
 public:
  explicit ConfigReader(const Json& json) : json_(json) {}

  // Reads a positive integer of at most `limit`. `transformers` knows some settings under two names; if several of
  // `names` are present, the last wins.
  void Size(std::initializer_list<const char*> names, int64_t& field, int64_t limit) {
    for (const char* name : names) Whole(name, field, 1, limit);
  }
  // Like Size(), but a JSON null sets `field` to 0.
  void OptionalSize(const char* name, int64_t& field, int64_t limit) {
    if (IsNull(name)) return void(field = 0);
    Whole(name, field, 1, limit);
  }
  void Whole(const char* name, int64_t& field, int64_t least, int64_t most) {
    Read(name, field, absl::StrCat("a whole number from ", least, " to ", most),
         [&](const Json& value) { return value.is_number_integer() && value >= least && value <= most; });
  }
  void Fraction(const char* name, double& field) {
    Read(name, field, "a number from 0 to 1",
         [](const Json& value) { return value.is_number() && value >= 0 && value <= 1; });
  }
  void Positive(const char* name, double& field) {
    Read(name, field, "a number above 0", [](const Json& value) { return value.is_number() && value > 0; });
  }
  // Like Positive(), but a JSON null sets `field` to 0.
  void OptionalPositive(const char* name, double& field) {
    if (IsNull(name)) return void(field = 0);
    Positive(name, field);
  }
  void NotNegative(const char* name, double& field) {
    Read(name, field, "a number that is not negative",
         [](const Json& value) { return value.is_number() && value >= 0; });
  }
  void Indices(const char* name, std::vector<int64_t>& field) {
    if (IsNull(name)) return;
    Read(name, field, "a list of whole numbers", [](const Json& value) {
      return value.is_array() && std::ranges::all_of(value, std::mem_fn(&Json::is_number_integer));
    });
  }
  void Flag(const char* name, bool& field) { Read(name, field, "true or false", std::mem_fn(&Json::is_boolean)); }
  void Text(const char* name, std::string& field) { Read(name, field, "a string", std::mem_fn(&Json::is_string)); }

  // Refuses a setting that Sluice does not implement, unless it is absent, null, empty or equal to `usual`.
  void Only(const char* name, const Json& usual = nullptr) {
    const Json value = json_.value(name, Json());
    if (!value.empty() && value != usual)
      status_.Update(
          BadInput(name, value.is_primitive() && value != true ? " = " + value.dump() : "", " is not supported"));
  }

  // Like Only(), unless the key has been read or skipped.
  void OnlyIfUnread(const char* name, const Json& usual) {
    if (!seen_.contains(name)) Only(name, usual);
  }
  void Skip(const char* name) { seen_.insert(name); }

  bool IsNull(const char* name) const { return json_.contains(name) && json_[name].is_null(); }
  const absl::Status& status() const { return status_; }

 private:
  template <typename T, typename Valid>
  void Read(const char* name, T& field, std::string_view expected, const Valid& valid) {
    Skip(name);
    const auto value = json_.find(name);
    if (value == json_.end()) return;
    if (!valid(*value)) return status_.Update(BadInput(name, " must be ", expected, ", not ", value->dump()));
    field = value->get<T>();
  }

  const Json& json_;
  absl::Status status_;
  std::set<std::string> seen_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_CONFIG_READER_H_
