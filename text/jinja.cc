#include "sluice/text/jinja.h"

#include <algorithm>
#include <cctype>
#include <exception>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "sluice/base/status.h"
#include "sluice/text/jinja_lexer.h"
#include "sluice/text/jinja_values.h"

namespace sluice::jinja {
namespace {

using enum Token::Kind;

// kMaxDepth and kMaxSourceBytes together bound the depth of the call stack.
constexpr int kMaxDepth = 64;
constexpr size_t kMaxSourceBytes = 64 << 10;

struct State {
  Value* Find(const std::string& name) {
    for (std::map<std::string, Value>& scope : std::views::reverse(scopes)) {
      if (const auto found = scope.find(name); found != scope.end()) return &found->second;
    }
    return nullptr;
  }

  // The variable scopes, innermost last. Each iteration of a loop has its own scope.
  std::vector<std::map<std::string, Value>> scopes;
  std::string output;
};

using Expression = std::function<Value(State&)>;
using Statement = std::function<void(State&)>;

Expression Constant(Value value) {
  return [value = std::move(value)](State&) { return value; };
}

void Loop(State& state, const std::vector<std::string>& names, const Value& over, const Expression& filter,
          const Statement& body) {
  const auto in_scope = [&](const Value& item, const auto& action) {
    std::map<std::string, Value>& scope = state.scopes.emplace_back();
    for (size_t i = 0; i < names.size(); ++i) scope[names[i]] = names.size() == 1 ? item : item.at(i);
    const absl::Cleanup leave = [&] { state.scopes.pop_back(); };
    return action();
  };
  std::vector<Value> items = ItemsOf(over);
  if (filter)
    std::erase_if(items, [&](const Value& item) { return !in_scope(item, [&] { return IsTrue(filter(state)); }); });
  for (int64_t i = 0, size = std::ssize(items); i < size; ++i) {
    in_scope(items[i], [&] {
      state.scopes.back()["loop"] = {{"index", i + 1},
                                     {"index0", i},
                                     {"first", i == 0},
                                     {"last", i + 1 == size},
                                     {"length", size},
                                     {"revindex", size - i},
                                     {"revindex0", size - i - 1},
                                     {"previtem", i > 0 ? items[i - 1] : Undefined()},
                                     {"nextitem", i + 1 < size ? items[i + 1] : Undefined()}};
      body(state);
    });
  }
}

// A recursive-descent parser that compiles a template into closures.
class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(Lex(source)) {}

  Statement Whole() {
    Statement body = Block();
    if (Peek().kind != kEnd) Refuse("the statement " + Peek(1).text + " is not supported here");
    return body;
  }

 private:
  const Token& Peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  bool At(std::string_view word, size_t ahead = 0) const {
    return Peek(ahead).kind == kWord && Peek(ahead).text == word;
  }

  bool Take(std::string_view word, std::string_view second = "") {
    if (!At(word) || (!second.empty() && !At(second, 1))) return false;
    next_ += second.empty() ? 1 : 2;
    return true;
  }

  void Expect(std::string_view word) {
    if (!Take(word)) Refuse(absl::StrCat("expected ", word, ", not ", Peek().text));
  }

  void ExpectTag(std::string_view word) {
    if (!Take("{%", word))
      Refuse(absl::StrCat("expected ", word, "; the statement ", Peek(1).text, " is not supported here"));
    Expect("%}");
  }

  std::string Name() {
    if (Peek().kind != kWord || (std::isalpha(static_cast<uint8_t>(Peek().text[0])) == 0 && Peek().text[0] != '_'))
      Refuse("expected a name, not " + Peek().text);
    return tokens_[next_++].text;
  }

  auto Descend() {
    if (++depth_ > kMaxDepth) Refuse("it is nested too deeply");
    return absl::Cleanup([this] { --depth_; });
  }

  // Parses statements up to the first tag that starts none, such as endif, and leaves that tag to the caller.
  Statement Block() {
    const auto guard = Descend();
    std::vector<Statement> statements;
    while (true) {
      if (Peek().kind == kText) {
        statements.emplace_back([text = tokens_[next_++].text](State& state) { state.output += text; });
      } else if (Take("{{")) {
        statements.emplace_back([value = Conditional()](State& state) { state.output += Show(value(state)); });
        Expect("}}");
      } else if (Take("{%", "if")) {
        statements.push_back(If());
      } else if (Take("{%", "for")) {
        statements.push_back(For());
      } else if (Take("{%", "set")) {
        statements.push_back(Set());
      } else if (Take("{%", "generation") || Take("{%", "endgeneration")) {
        Expect("%}");
      } else {
        return [statements = std::move(statements)](State& state) {
          for (const Statement& statement : statements) statement(state);
        };
      }
    }
  }

  Statement If() {
    std::vector<std::pair<Expression, Statement>> branches;
    for (bool more = true; more; more = Take("{%", "elif")) {
      Expression condition = Conditional();
      Expect("%}");
      branches.emplace_back(std::move(condition), Block());
    }
    if (At("else", 1)) {
      ExpectTag("else");
      branches.emplace_back(Constant(true), Block());
    }
    ExpectTag("endif");
    return [branches = std::move(branches)](State& state) {
      for (const auto& [condition, body] : branches) {
        if (IsTrue(condition(state))) return body(state);
      }
    };
  }

  Statement For() {
    std::vector<std::string> names = {Name()};
    while (Take(",")) names.push_back(Name());
    Expect("in");
    const Expression over = Or();
    const Expression filter = Take("if") ? Conditional() : nullptr;
    Expect("%}");
    const Statement body = Block();
    ExpectTag("endfor");
    return [=](State& state) { Loop(state, names, over(state), filter, body); };
  }

  Statement Set() {
    const std::string name = Name();
    const std::string field = Take(".") ? Name() : "";
    Expect("=");
    const Expression expression = Conditional();
    Expect("%}");
    return [=](State& state) {
      Value value = expression(state);
      if (!field.empty() && state.Find(name) == nullptr) Refuse(name + " is not a namespace");
      (field.empty() ? state.scopes.back()[name] : (*state.Find(name))[field]) = std::move(value);
    };
  }

  Expression Conditional() {
    const auto guard = Descend();
    Expression value = Or();
    if (!Take("if")) return value;
    const Expression condition = Or();
    const Expression otherwise = Take("else") ? Conditional() : Constant(Undefined());
    return [=](State& state) { return IsTrue(condition(state)) ? value(state) : otherwise(state); };
  }

  // Parses a short-circuiting `and` or `or`. As in Python, its value is the first operand that decides the result.
  Expression Logical(std::string_view word, Expression (Parser::*operand)()) {
    std::vector<Expression> operands = {(this->*operand)()};
    while (Take(word)) operands.push_back((this->*operand)());
    if (operands.size() == 1) return std::move(operands[0]);
    return [operands = std::move(operands), decisive = word == "or"](State& state) {
      Value value;
      for (const Expression& each : operands) {
        value = each(state);
        if (IsTrue(value) == decisive) break;
      }
      return value;
    };
  }

  Expression Or() { return Logical("or", &Parser::And); }
  Expression And() { return Logical("and", &Parser::Not); }

  static Expression Negated(Expression operand) {
    return [operand = std::move(operand)](State& state) { return !IsTrue(operand(state)); };
  }

  static Expression Binary(std::string operation, Expression a, Expression b) {
    return [operation = std::move(operation), a = std::move(a), b = std::move(b)](State& state) {
      return Operate(operation, a(state), b(state));
    };
  }

  Expression Not() {
    const auto guard = Descend();
    if (Take("not")) return Negated(Not());
    Expression left = Arithmetic(0);
    if (Take("not", "in")) return Negated(Binary("in", std::move(left), Arithmetic(0)));
    for (const char* operation : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (Take(operation)) return Binary(operation, std::move(left), Arithmetic(0));
    }
    return left;
  }

  Expression Arithmetic(size_t level) {
    static const std::vector<std::vector<std::string>> kLevels = {{"+", "-"}, {"~"}, {"*", "//", "%"}};
    if (level == kLevels.size()) return Filters(Take("-") ? Binary("-", Constant(0), Postfix()) : Postfix());
    Expression left = Arithmetic(level + 1);
    while (Peek().kind == kWord && std::ranges::count(kLevels[level], Peek().text) > 0) {
      const std::string operation = tokens_[next_++].text;
      left = Binary(operation, std::move(left), Arithmetic(level + 1));
    }
    return left;
  }

  // Parses an argument list in parentheses, if one follows.
  std::function<Arguments(State&)> ArgumentList() {
    std::vector<std::pair<std::string, Expression>> given;
    for (bool more = Take("("); more && !Take(")");) {
      const std::string name = At("=", 1) ? Name() : "";
      if (!name.empty()) Expect("=");
      given.emplace_back(name, Conditional());
      if (!At(")")) Expect(",");
    }
    return [given = std::move(given)](State& state) {
      Arguments arguments;
      for (const auto& [name, value] : given)
        (name.empty() ? arguments.listed.emplace_back() : arguments.named[name]) = value(state);
      return arguments;
    };
  }

  Expression Filters(Expression value) {
    while (At("|") || At("is")) {
      const bool tests = tokens_[next_++].text == "is";
      const bool negated = tests && Take("not");
      const std::string name = Name();
      value = [=, inner = std::move(value), arguments = ArgumentList()](State& state) -> Value {
        if (tests) return Test(name, inner(state), arguments(state)) != negated;
        return Filter(name, inner(state), arguments(state));
      };
    }
    return value;
  }

  Expression Postfix() {
    Expression value = Primary();
    while (true) {
      if (Take("[")) {
        value = Index(std::move(value));
      } else if (!Take(".")) {
        return value;
      } else if (const std::string name = Name(); At("(")) {
        value = [name, inner = std::move(value), arguments = ArgumentList()](State& state) {
          return CallMethod(name, inner(state), arguments(state));
        };
      } else {
        value = [name, inner = std::move(value)](State& state) { return Subscript(inner(state), name); };
      }
    }
  }

  Expression Index(Expression value) {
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

  // Parses a list or dict literal whose opening bracket has been consumed.
  Expression Collection(std::string_view end) {
    std::vector<std::pair<Expression, Expression>> items;
    while (!Take(end)) {
      auto& [key, value] = items.emplace_back(nullptr, Conditional());
      if (end == "}") {
        Expect(":");
        key = std::exchange(value, Conditional());
      }
      if (!At(end)) Expect(",");
    }
    return [items = std::move(items), empty = end == "}" ? Value::object() : Value::array()](State& state) {
      Value collection = empty;
      for (const auto& [key, value] : items)
        (key ? collection[Show(key(state))] : collection.emplace_back()) = value(state);
      return collection;
    };
  }

  Expression Primary() {
    if (Peek().kind == kString) {
      std::string text;
      while (Peek().kind == kString) text += tokens_[next_++].text;
      return Constant(text);
    }
    if (int number = 0; Peek().kind == kNumber && absl::SimpleAtoi(tokens_[next_++].text, &number))
      return Constant(number);
    if (Take("[")) return Collection("]");
    if (Take("{")) return Collection("}");
    if (Take("(")) {
      Expression inner = Conditional();
      Expect(")");
      return inner;
    }
    if (Take("true") || Take("True")) return Constant(true);
    if (Take("false") || Take("False")) return Constant(false);
    if (Take("none") || Take("None")) return Constant(nullptr);
    const std::string name = Name();
    if (At("("))
      return [name, arguments = ArgumentList()](State& state) { return CallFunction(name, arguments(state)); };
    return [name](State& state) { return state.Find(name) == nullptr ? Undefined() : *state.Find(name); };
  }

  const std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

absl::StatusOr<Template> Compile(std::string_view source) {
  if (source.size() > kMaxSourceBytes) return BadInput("larger than the limit of 64 KiB");
  Statement body;
  try {
    body = Parser(source).Whole();
  } catch (const std::exception& error) {
    return BadInput(error.what());
  }
  return [body](const OrderedJson& variables) -> absl::StatusOr<std::string> {
    // strftime_now gets a placeholder variable, because templates test whether it is defined before they call it.
    State state;
    state.scopes.emplace_back()["strftime_now"] = true;
    for (const auto& [name, value] : variables.items()) state.scopes[0][name] = value;
    try {
      body(state);
    } catch (const std::exception& error) {
      return BadInput(error.what());
    }
    return std::move(state.output);
  };
}

}  // namespace sluice::jinja
