#include "sluice/text/jinja/statements.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sluice/text/jinja/printing.h"

namespace sluice::jinja {
namespace {

constexpr int kMaxNesting = 1000;

void Assign(State& state, const std::vector<int>& targets, const Value& value) {
  if (targets.size() == 1) return state.Set(targets[0], value);
  const Value parts = value.Items();
  if (parts.list()->items.size() != targets.size())
    Refuse(absl::StrCat("expected ", targets.size(), " values to unpack"));
  for (size_t i = 0; i < targets.size(); ++i) state.Set(targets[i], parts.list()->items[i]);
}

// Returns what `body` writes, which then does not reach the output.
Text Capture(State& state, const Statement& body) {
  Text outer = std::exchange(state.output, Text());
  if (body(state) != Flow::kNext) Refuse("break or continue is outside a loop");
  return std::exchange(state.output, std::move(outer));
}

Statement Printing(Expression value) {
  return [value = std::move(value)](State& state) {
    const Value result = value(state);
    Print(result, state.output);
    return Flow::kNext;
  };
}

struct ForLoop {
  Flow operator()(State& state) const {
    Value items = over(state).Items();
    if (filter) {
      List kept;
      for (const Value& item : items.list()->items) {
        const auto scope = state.OpenScope();
        Assign(state, targets, item);
        Spend();
        if (filter(state).IsTrue()) kept.Add(item);
      }
      items = std::move(kept);
    }
    if (items.list()->items.empty() && otherwise) {
      const auto scope = state.OpenScope();
      return otherwise(state);
    }
    for (int64_t i = 0; i < std::ssize(items.list()->items); ++i) {
      Spend(3);
      const auto scope = state.OpenScope();
      state.Set(loop, Loop{items, i});
      Assign(state, targets, items.list()->items[i]);
      if (body(state) == Flow::kBreak) break;
    }
    return Flow::kNext;
  }

  int loop;
  std::vector<int> targets;
  Expression over;
  Expression filter;
  Statement body;
  Statement otherwise;
};

struct MacroDefinition {
  struct Parameter {
    std::string name;
    int variable;
    Expression otherwise;
  };

  // `closure` holds the local variables at the place of the definition.
  Value Call(State& state, const std::vector<std::pair<int, Value>>& closure, const Arguments& arguments) const {
    Spend(4 + std::ssize(closure) + std::ssize(parameters) * (1 + std::ssize(arguments.named)));
    state.nesting += depth;
    if (state.nesting > kMaxNesting) Refuse("its macros call each other too deeply");
    const auto known = [&](const auto& given) {
      return std::ranges::count(parameters, given.first, &Parameter::name) > 0;
    };
    if (arguments.listed.size() > parameters.size() || !std::ranges::all_of(arguments.named, known))
      Refuse("the macro " + name + " does not take these arguments");
    const auto scope = state.OpenScope(/*of_macro=*/true);
    state.locals.insert(state.locals.end(), closure.begin(), closure.end());
    for (size_t i = 0; const Parameter& parameter : parameters) {
      const bool given = i < arguments.listed.size() ||
                         std::ranges::count(arguments.named, parameter.name, &std::pair<std::string, Value>::first) > 0;
      state.Set(parameter.variable, given                 ? arguments.Get(i, parameter.name)
                                    : parameter.otherwise ? parameter.otherwise(state)
                                                          : Value());
      ++i;
    }
    Text text = Capture(state, body);
    state.nesting -= depth;
    return text;
  }

  std::string name;
  std::vector<Parameter> parameters;
  Statement body;
  // The most levels of syntax within the macro.
  int depth = 0;
};

}  // namespace

Statement StatementParser::Whole() {
  Statement body = Block();
  if (Peek().kind != Token::Kind::kEnd) Refuse("the statement " + Peek(1).text + " is not supported here");
  return body;
}

void StatementParser::ExpectTag(std::string_view word) {
  if (!Take("{%", word))
    Refuse(Peek().kind == Token::Kind::kEnd
               ? absl::StrCat(word, " is missing")
               : absl::StrCat("expected ", word, "; the statement ", Peek(1).text, " is not supported here"));
  Expect("%}");
}

// Parses statements up to the first tag that starts none, such as endif, and leaves that tag to the caller.
Statement StatementParser::Block() {
  const auto restore = KeepDepth();
  Descend();
  std::vector<Statement> statements;
  while (true) {
    if (Peek().kind == Token::Kind::kText) {
      if (const std::string& text = Next().text; !text.empty())
        statements.push_back(Printing([value = Value(Text(text))](State&) { return value; }));
    } else if (Take("{{")) {
      statements.push_back(Printing(Several()));
      Expect("}}");
    } else if (Statement statement = Tag()) {
      statements.push_back(std::move(statement));
    } else {
      break;
    }
  }
  return [statements = std::move(statements)](State& state) {
    for (const Statement& statement : statements) {
      Spend();
      if (const Flow flow = statement(state); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  };
}

// Returns null if the next tag starts no statement.
Statement StatementParser::Tag() {
  const auto restore = KeepDepth();
  if (Take("{%", "if")) return If();
  if (Take("{%", "for")) return For();
  if (Take("{%", "set")) return Set();
  if (Take("{%", "with")) return With();
  if (Take("{%", "macro")) return Macro();
  if (Take("{%", "filter")) return Printing(Captured("endfilter", /*starts_with_filter=*/true));
  if (Take("{%", "generation")) {
    marks_generation_ = true;
    return Printing([captured = Captured("endgeneration", /*starts_with_filter=*/false)](State& state) {
      Text text;
      Print(captured(state), text);
      text.Attribute(Span::kGenerated);
      return text;
    });
  }
  const Flow flow = Take("{%", "break") ? Flow::kBreak : Take("{%", "continue") ? Flow::kContinue : Flow::kNext;
  if (flow == Flow::kNext) return nullptr;
  Expect("%}");
  return [flow](State&) { return flow; };
}

Statement StatementParser::If() {
  std::vector<std::pair<Expression, Statement>> branches;
  for (bool more = true; more; more = Take("{%", "elif")) {
    Expression condition = Several();
    Expect("%}");
    branches.emplace_back(std::move(condition), Block());
  }
  if (At("else", 1)) {
    ExpectTag("else");
    branches.emplace_back(nullptr, Block());
  }
  ExpectTag("endif");
  return [branches = std::move(branches)](State& state) {
    for (const auto& [condition, body] : branches) {
      Spend();
      if (!condition || condition(state).IsTrue()) return body(state);
    }
    return Flow::kNext;
  };
}

std::vector<int> StatementParser::Targets() {
  const bool enclosed = Take("(");
  std::vector<int> targets = {Variable(Name())};
  while (Take(",")) targets.push_back(Variable(Name()));
  if (enclosed) Expect(")");
  return targets;
}

Statement StatementParser::For() {
  ForLoop loop{Variable("loop"), Targets()};
  Expect("in");
  loop.over = Several(/*conditional=*/false);
  if (Take("if")) loop.filter = Conditional();
  Expect("%}");
  loop.body = Block();
  if (At("else", 1)) {
    ExpectTag("else");
    loop.otherwise = Block();
  }
  ExpectTag("endfor");
  return loop;
}

Expression StatementParser::Captured(std::string_view end, bool starts_with_filter) {
  // The filters come before the block that they apply to.
  const auto body = std::make_shared<Statement>();
  Expression value = [body](State& state) {
    const auto scope = state.OpenScope();
    return Capture(state, *body);
  };
  value = Filters(starts_with_filter ? OneFilter(std::move(value)) : std::move(value));
  Expect("%}");
  *body = Block();
  ExpectTag(end);
  return value;
}

Statement StatementParser::Set() {
  std::vector<int> targets = Targets();
  const Value field = Take(".") ? Value(Text(Name())) : Value();
  const bool in_tag = Take("=");
  Expression value = in_tag ? Several() : Captured("endset", /*starts_with_filter=*/false);
  if (in_tag) Expect("%}");
  return [targets = std::move(targets), field, value = std::move(value)](State& state) {
    Value result = value(state);
    if (field.is_undefined()) {
      Assign(state, targets, result);
    } else if (Dict* fields = state.Get(targets[0]).fields()) {
      fields->Set(field, std::move(result));
    } else {
      Refuse("it sets " + field.String() + " on something that is not a namespace");
    }
    return Flow::kNext;
  };
}

Statement StatementParser::With() {
  std::vector<std::pair<int, Expression>> bindings;
  for (; !Take("%}"); Take(",")) {
    const int variable = Variable(Name());
    Expect("=");
    bindings.emplace_back(variable, Conditional());
  }
  Statement body = Block();
  ExpectTag("endwith");
  return [bindings = std::move(bindings), body = std::move(body)](State& state) {
    std::vector<std::pair<int, Value>> values;
    values.reserve(bindings.size());
    Spend(std::ssize(bindings));
    for (const auto& [variable, value] : bindings) values.emplace_back(variable, value(state));
    const auto scope = state.OpenScope();
    state.locals.insert(state.locals.end(), values.begin(), values.end());
    return body(state);
  };
}

Statement StatementParser::Macro() {
  const auto macro = std::make_shared<MacroDefinition>(MacroDefinition{.name = Name()});
  const int outer_deepest = std::exchange(deepest_, depth_);
  for (Expect("("); !Take(")"); Take(",")) {
    const std::string name = Name();
    macro->parameters.push_back({name, Variable(name), Take("=") ? Conditional() : nullptr});
  }
  Expect("%}");
  macro->body = Block();
  ExpectTag("endmacro");
  macro->depth = deepest_ - depth_;
  deepest_ = std::max(deepest_, outer_deepest);
  return [macro, variable = Variable(macro->name)](State& state) {
    Function& function = state.functions.emplace_back();
    state.Set(variable, &function);
    std::vector closure(state.locals.begin() + static_cast<int64_t>(state.frame), state.locals.end());
    const size_t bytes = 256 + closure.size() * sizeof(closure[0]);
    function = [&state, macro, charge = Charge(bytes), closure = std::move(closure)](const Arguments& arguments) {
      return macro->Call(state, closure, arguments);
    };
    return Flow::kNext;
  };
}

}  // namespace sluice::jinja
