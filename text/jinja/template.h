// Runs Jinja templates as `transformers` does, within a budget of steps and memory. docs/chat-templates.md lists the
// parts of the language that are supported. Any other part gives an error that names it.

#ifndef SLUICE_TEXT_JINJA_TEMPLATE_H_
#define SLUICE_TEXT_JINJA_TEMPLATE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/text/jinja/statements.h"
#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

// Every error is kInvalidArgument.
class Template {
 public:
  // Fails for a syntax error or an unsupported statement. Unsupported filters, tests, methods and functions are
  // reported only when a rendering reaches them.
  static absl::StatusOr<Template> Compile(std::string_view source);

  // `input_bytes` is the size of the variables, with which the budget grows. strftime_now() formats `now`.
  absl::StatusOr<Text> Render(const Dict& variables, int64_t input_bytes, absl::Time now) const;

  // Whether the template has a variable of this name.
  bool Mentions(std::string_view variable) const { return variables_.contains(variable); }
  // Whether the template has a {% generation %} block.
  bool marks_generation() const { return marks_generation_; }

 private:
  Statement body_;
  absl::flat_hash_map<std::string, int> variables_;
  bool marks_generation_ = false;
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_TEMPLATE_H_
