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
  static absl::StatusOr<Pattern> Compile(const std::string& expression, bool literal = false);

  // Calls `visit` with each match and each stretch between them, in order, but never with an empty one. It throws if
  // the expression runs out of room.
  void Cut(std::string_view text, const std::function<void(std::string_view part, bool matches)>& visit) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_PATTERN_H_
