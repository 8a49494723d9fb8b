// A recursive-descent parser that compiles Jinja expressions into closures.

#ifndef SLUICE_TEXT_JINJA_EXPRESSIONS_H_
#define SLUICE_TEXT_JINJA_EXPRESSIONS_H_

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "sluice/text/jinja/lexer.h"
#include "sluice/text/jinja/state.h"

namespace sluice::jinja {

using Expression = std::function<Value(State&)>;

class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view source) : tokens_(Lex(source)) {}

  // The numbers of the variables that have been named so far.
  const absl::flat_hash_map<std::string, int>& variables() const { return variables_; }

 protected:
  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();
  bool At(std::string_view word, size_t ahead = 0) const;
  // Consumes `word`, followed by `second` if that is given, or else nothing.
  bool Take(std::string_view word, std::string_view second = "");
  void Expect(std::string_view word);
  std::string Name();
  int Variable(const std::string& name);

  // Counts one more level of syntax, and refuses too many, since each is a level of the call stack too.
  void Descend();
  // Undoes the calls of Descend() that are made while the result lives.
  auto KeepDepth() {
    return absl::Cleanup([this, depth = depth_] { depth_ = depth; });
  }

  // Parses an expression, or several with commas between them as a tuple. Unless `conditional` is set, an `if` ends it.
  Expression Several(bool conditional = true);
  Expression Conditional();
  // Parses any filters and tests that are applied to `value`.
  Expression Filters(Expression value);
  // Parses one filter, without the bar before it.
  Expression OneFilter(Expression value);

  // The number of levels of syntax at this point, and the most so far.
  int depth_ = 0;
  int deepest_ = 0;

 private:
  Expression Logical(bool is_or);
  Expression Not();
  Expression Comparison();
  Expression Arithmetic(size_t level);
  Expression Unary();
  Expression Postfix();
  Expression Index(Expression value);
  Expression Primary();
  Expression Mapping();
  std::function<Arguments(State&)> ArgumentList();

  const std::vector<Token> tokens_;
  size_t next_ = 0;
  absl::flat_hash_map<std::string, int> variables_;
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_EXPRESSIONS_H_
