// A regular expression of tokenizer.json, over valid UTF-8.

#ifndef SLUICE_TEXT_PATTERN_H_
#define SLUICE_TEXT_PATTERN_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

class Pattern {
 public:
  // Compiles a regular expression, or a plain string if `literal` is set. A bad expression gives kInvalidArgument.
  static absl::StatusOr<Pattern> Compile(const std::string& expression, bool literal = false);

  // Splits `text`, and calls `visit` in order with each match and each span between matches, but never with an empty
  // one. Throws std::runtime_error if matching fails, as when it exceeds PCRE2's resource limits.
  void Cut(std::string_view text, const std::function<void(std::string_view part, bool matches)>& visit) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_PATTERN_H_
