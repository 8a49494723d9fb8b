// Compiles the statements of a Jinja template into closures.

#ifndef SLUICE_TEXT_JINJA_STATEMENTS_H_
#define SLUICE_TEXT_JINJA_STATEMENTS_H_

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "sluice/text/jinja/expressions.h"

namespace sluice::jinja {

// What a statement asks of the loop around it.
enum class Flow : uint8_t { kNext, kContinue, kBreak };
using Statement = std::function<Flow(State&)>;

class StatementParser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Parses the whole template.
  Statement Whole();
  // Whether a {% generation %} block has been parsed.
  bool marks_generation() const { return marks_generation_; }

 private:
  void ExpectTag(std::string_view word);
  Statement Block();
  Statement Tag();
  Statement If();
  Statement For();
  Statement Set();
  Statement With();
  Statement Macro();
  std::vector<int> Targets();
  // Parses any filters, the end of their tag, and a block up to the tag `end`. The result is the block's filtered text.
  Expression Captured(std::string_view end, bool starts_with_filter);

  bool marks_generation_ = false;
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_STATEMENTS_H_
