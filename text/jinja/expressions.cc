#include "sluice/text/jinja/expressions.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "sluice/text/jinja/filters.h"
#include "sluice/text/jinja/operators.h"

namespace sluice::jinja {
namespace {

using enum Token::Kind;

constexpr int kMaxDepth = 200;

Expression Constant(Value value) {
  return [value = std::move(value)](State&) { return value; };
}

Expression Sequence(std::vector<Expression> items, List::Kind kind) {
  return [items = std::move(items), kind](State& state) {
    List list{kind};
    for (const Expression& item : items) list.Add(item(state));
    return Value(std::move(list));
  };
}

Value NumberOf(const std::string& digits) {
  if (int64_t whole = 0; absl::SimpleAtoi(digits, &whole)) return whole;
  double real = 0;
  if (digits.find_first_of(".e") == std::string::npos || !absl::SimpleAtod(digits, &real))
    Refuse("cannot read the number " + digits);
  return real;
}

}  // namespace

const Token& ExpressionParser::Peek(size_t ahead) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }

const Token& ExpressionParser::Next() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }

bool ExpressionParser::At(std::string_view word, size_t ahead) const {
  return Peek(ahead).kind == kWord && Peek(ahead).text == word;
}

bool ExpressionParser::Take(std::string_view word, std::string_view second) {
  if (!At(word) || (!second.empty() && !At(second, 1))) return false;
  next_ += second.empty() ? 1 : 2;
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Take(word)) Refuse(absl::StrCat("expected ", word, ", not ", Peek().text));
}

std::string ExpressionParser::Name() {
  if (Peek().kind != kWord || (!absl::ascii_isalpha(Peek().text[0]) && Peek().text[0] != '_'))
    Refuse("expected a name, not " + Peek().text);
  return Next().text;
}

int ExpressionParser::Variable(const std::string& name) {
  return variables_.try_emplace(name, variables_.size()).first->second;
}

void ExpressionParser::Descend() {
  deepest_ = std::max(deepest_, ++depth_);
  if (depth_ > kMaxDepth) Refuse("it is nested too deeply");
}

Expression ExpressionParser::Several(bool conditional) {
  const auto one = [&] { return conditional ? Conditional() : Logical(/*is_or=*/true); };
  std::vector<Expression> items;
  items.push_back(one());
  if (!At(",")) return std::move(items[0]);
  while (Take(",") && !At(")") && !At("%}") && !At("}}")) items.push_back(one());
  return Sequence(std::move(items), List::Kind::kTuple);
}

Expression ExpressionParser::Conditional() {
  const auto restore = KeepDepth();
  Descend();
  Expression value = Logical(/*is_or=*/true);
  if (!Take("if")) return value;
  Expression condition = Logical(/*is_or=*/true);
  Expression otherwise = Take("else") ? Conditional() : Constant({});
  return [value = std::move(value), condition = std::move(condition), otherwise = std::move(otherwise)](State& state) {
    return condition(state).IsTrue() ? value(state) : otherwise(state);
  };
}

// As in Python, the value of `and` and `or` is the first operand that decides the result.
Expression ExpressionParser::Logical(bool is_or) {
  std::vector<Expression> operands;
  for (bool more = true; more; more = Take(is_or ? "or" : "and"))
    operands.push_back(is_or ? Logical(/*is_or=*/false) : Not());
  if (operands.size() == 1) return std::move(operands[0]);
  return [operands = std::move(operands), is_or](State& state) {
    Value value;
    for (const Expression& operand : operands) {
      Spend();
      value = operand(state);
      if (value.IsTrue() == is_or) break;
    }
    return value;
  };
}

Expression ExpressionParser::Not() {
  if (!Take("not")) return Comparison();
  Descend();
  return [operand = Not()](State& state) { return !operand(state).IsTrue(); };
}

Expression ExpressionParser::Comparison() {
  Expression first = Arithmetic(0);
  std::vector<std::pair<Operator, Expression>> rest;
  while (Peek().kind == kWord) {
    const std::optional<Operator> operation = Take("not", "in") ? Operator::kNotIn : OperatorNamed(Peek().text);
    if (!operation) break;
    if (operation != Operator::kNotIn) Next();
    rest.emplace_back(*operation, Arithmetic(0));
  }
  if (rest.empty()) return first;
  return [first = std::move(first), rest = std::move(rest)](State& state) {
    Value left = first(state);
    for (const auto& [operation, operand] : rest) {
      Value right = operand(state);
      if (!Operate(operation, left, right).IsTrue()) return false;
      left = std::move(right);
    }
    return true;
  };
}

Expression ExpressionParser::Arithmetic(size_t level) {
  static const std::vector<std::vector<std::string>> kLevels = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == kLevels.size()) {
    const auto restore = KeepDepth();
    return Filters(Unary());
  }
  Expression first = Arithmetic(level + 1);
  std::vector<std::pair<Operator, Expression>> rest;
  while (Peek().kind == kWord && std::ranges::count(kLevels[level], Peek().text) > 0) {
    const Operator operation = OperatorNamed(Next().text).value_or(Operator::kAdd);
    rest.emplace_back(operation, Arithmetic(level + 1));
  }
  if (rest.empty()) return first;
  return [first = std::move(first), rest = std::move(rest)](State& state) {
    Value value = first(state);
    for (const auto& [operation, operand] : rest) value = Operate(operation, value, operand(state));
    return value;
  };
}

Expression ExpressionParser::Unary() {
  if (!At("-") && !At("+")) return Postfix();
  Descend();
  const int sign = Next().text == "-" ? -1 : 1;
  return [sign, operand = Unary()](State& state) { return Operate(Operator::kMultiply, operand(state), sign); };
}

// Parses an argument list in parentheses, if one follows.
std::function<Arguments(State&)> ExpressionParser::ArgumentList() {
  std::vector<std::pair<std::string, Expression>> given;
  for (const bool present = Take("("); present && !Take(")");) {
    std::string name = At("=", 1) ? Name() : "";
    if (!name.empty()) Expect("=");
    given.emplace_back(std::move(name), Conditional());
    if (!At(")")) Expect(",");
  }
  return [given = std::move(given)](State& state) {
    Spend(std::ssize(given));
    Arguments arguments;
    for (const auto& [name, value] : given) {
      Value result = value(state);
      name.empty() ? arguments.listed.push_back(std::move(result))
                   : arguments.named.push_back({name, std::move(result)});
    }
    return arguments;
  };
}

Expression ExpressionParser::OneFilter(Expression value) {
  Descend();
  std::string name = Name();
  return [name = std::move(name), value = std::move(value), arguments = ArgumentList()](State& state) {
    const Value operand = value(state);
    return Filter(name, operand, arguments(state));
  };
}

Expression ExpressionParser::Filters(Expression value) {
  while (At("|") || At("is")) {
    if (Next().text == "|") {
      value = OneFilter(std::move(value));
      continue;
    }
    Descend();
    const bool negated = Take("not");
    std::string name = Name();
    // A test's one argument needs no parentheses, as in `x is divisibleby 3`.
    const bool bare =
        Peek().kind != kWord || At("[") ||
        (absl::ascii_isalpha(Peek().text[0]) && !At("else") && !At("or") && !At("and") && !At("if") && !At("is"));
    auto arguments = bare ? [one = Postfix()](State& state) { return Arguments{{one(state)}}; } : ArgumentList();
    value = [negated, name = std::move(name), inner = std::move(value), arguments = std::move(arguments)](
                State& state) { return Test(name, inner(state), arguments(state)) != negated; };
  }
  return value;
}

Expression ExpressionParser::Postfix() {
  Expression value = Primary();
  while (At("[") || At("(") || At(".")) {
    Descend();
    if (Take("[")) {
      value = Index(std::move(value));
    } else if (!Take(".")) {
      value = [inner = std::move(value), arguments = ArgumentList()](State& state) {
        return Call(inner(state), arguments(state));
      };
    } else if (Peek().kind == kNumber) {
      value = [inner = std::move(value), index = NumberOf(Next().text)](State& state) {
        return Subscript(inner(state), index);
      };
    } else if (const std::string name = Name(); At("(")) {
      value = [name, inner = std::move(value), arguments = ArgumentList()](State& state) {
        return CallMethod(name, inner(state), arguments(state));
      };
    } else {
      value = [name, inner = std::move(value)](State& state) { return Attribute(inner(state), name); };
    }
  }
  return value;
}

Expression ExpressionParser::Index(Expression value) {
  std::vector<Expression> parts;
  for (bool more = true; more; more = parts.size() < 3 && Take(":"))
    parts.push_back(At(":") || At("]") ? Constant(nullptr) : Conditional());
  Expect("]");
  const bool slices = parts.size() > 1;
  parts.resize(3, Constant(nullptr));
  return [slices, parts = std::move(parts), value = std::move(value)](State& state) {
    return slices ? Slice(value(state), parts[0](state), parts[1](state), parts[2](state))
                  : Subscript(value(state), parts[0](state));
  };
}

Expression ExpressionParser::Mapping() {
  std::vector<std::pair<Expression, Expression>> items;
  while (!Take("}")) {
    Expression key = Conditional();
    Expect(":");
    items.emplace_back(std::move(key), Conditional());
    if (!At("}")) Expect(",");
  }
  return [items = std::move(items)](State& state) {
    Dict dict;
    for (const auto& [key, value] : items) dict.Set(key(state), value(state));
    return Value(std::move(dict));
  };
}

Expression ExpressionParser::Primary() {
  if (Peek().kind == kString) {
    Text text;
    while (Peek().kind == kString) text.Append(Next().text);
    return Constant(std::move(text));
  }
  if (Peek().kind == kNumber) return Constant(NumberOf(Next().text));
  if (Take("{")) return Mapping();
  if (Take("[")) {
    std::vector<Expression> items;
    while (!Take("]")) {
      items.push_back(Conditional());
      if (!At("]")) Expect(",");
    }
    return Sequence(std::move(items), List::Kind::kList);
  }
  if (Take("(")) {
    Expression inner = At(")") ? Constant(Tuple({})) : Several();
    Expect(")");
    return inner;
  }
  if (Take("true") || Take("True")) return Constant(true);
  if (Take("false") || Take("False")) return Constant(false);
  if (Take("none") || Take("None")) return Constant(nullptr);
  const std::string name = Name();
  return [name, variable = Variable(name), called = At("(")](State& state) {
    Spend(1 + std::ssize(state.locals) / 32);
    const Value& value = state.Get(variable);
    if (called && value.is_undefined()) Refuse("the function " + name + " is not supported");
    return value;
  };
}

}  // namespace sluice::jinja
