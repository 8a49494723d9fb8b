#include "sluice/text/jinja/template.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/text/jinja/printing.h"

namespace sluice::jinja {
namespace {

// The budget of one rendering: a fixed part, and a part for each byte of the variables.
constexpr int64_t kSteps = 20'000'000;
constexpr int64_t kStepsPerByte = 16;
constexpr int64_t kBytes = 32 << 20;
constexpr int64_t kBytesPerByte = 8;
// The limit of Jinja's sandbox.
constexpr int64_t kLongestRange = 100'000;

Value Range(const Arguments& arguments) {
  const bool from_zero = arguments.listed.size() < 2;
  const double stop = static_cast<double>(arguments.Get(from_zero ? 0 : 1, "").Integer());
  const double step = static_cast<double>(arguments.Get(2, "", 1).Integer());
  const double start = from_zero ? 0 : static_cast<double>(arguments.listed[0].Integer());
  if (step == 0 || (stop - start) / step > kLongestRange || std::max(std::abs(start), std::abs(stop)) > 0x1p52)
    Refuse("a range is too long");
  List numbers;
  for (int i = 0; i < (stop - start) / step; ++i) numbers.Add(static_cast<int64_t>(start + i * step));
  return numbers;
}

Dict DictOf(const Arguments& arguments) {
  Dict dict;
  for (const Value& given : arguments.listed) {
    if (given.dict() == nullptr) Refuse("expected a mapping, not " + given.TypeName());
    for (const auto& [key, value] : given.dict()->items) dict.Set(key, value);
  }
  for (const auto& [name, value] : arguments.named) dict.Set(Text(name), value);
  return dict;
}

}  // namespace

absl::StatusOr<Template> Template::Compile(std::string_view source) {
  Template result;
  try {
    StatementParser parser(source);
    result.body_ = parser.Whole();
    result.variables_ = parser.variables();
    result.marks_generation_ = parser.marks_generation();
  } catch (const std::exception& error) {
    return BadInput(error.what());
  }
  return result;
}

absl::StatusOr<Text> Template::Render(const Dict& variables, int64_t input_bytes, absl::Time now) const {
  State state{.globals = std::vector<Value>(variables_.size())};
  const auto define = [&](std::string_view name, Value value) {
    if (const auto found = variables_.find(name); found != variables_.end()) state.Set(found->second, std::move(value));
  };
  const std::pair<const char*, Function> functions[] = {
      {"range", Range},
      {"dict", DictOf},
      {"namespace", [&](const Arguments& arguments) { return &state.namespaces.emplace_back(DictOf(arguments)); }},
      {"raise_exception",
       [](const Arguments& arguments) -> Value { Refuse(Printed(arguments.Get(0, "")).String().substr(0, 500)); }},
      {"strftime_now",
       [&](const Arguments& arguments) {
         const std::string format = arguments.Get(0, "format").String();
         if (format.size() > 256) Refuse("the format of a date is too long");
         Spend(100);
         return Text(absl::FormatTime(format, now, absl::LocalTimeZone()));
       }},
  };
  for (const auto& [name, function] : functions) define(name, &function);
  for (const auto& [name, value] : variables.items) define(name.String(), value);
  try {
    const Budget budget(kSteps + kStepsPerByte * input_bytes, kBytes + kBytesPerByte * input_bytes);
    body_(state);
  } catch (const std::exception& error) {
    return BadInput(error.what());
  }
  return std::move(state.output);
}

}  // namespace sluice::jinja
