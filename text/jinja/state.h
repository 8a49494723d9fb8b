// The variables and the output of one rendering of a template.

#ifndef SLUICE_TEXT_JINJA_STATE_H_
#define SLUICE_TEXT_JINJA_STATE_H_

#include <cstdint>
#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

// A variable is known by the number that the parser gave its name.
struct State {
  const Value& Get(int variable) const {
    for (size_t i = locals.size(); i > frame; --i) {
      if (locals[i - 1].first == variable) return locals[i - 1].second;
    }
    return globals[variable];
  }

  void Set(int variable, Value value) {
    if (scopes == 0) {
      globals[variable] = std::move(value);
    } else {
      // The new entry hides any older one. There is at most one for each statement of the scope.
      locals.emplace_back(variable, std::move(value));
    }
  }

  // Opens a scope, which ends with the result. A macro's scope does not see the local variables of its caller.
  auto OpenScope(bool of_macro = false) {
    ++scopes;
    return absl::Cleanup([this, size = locals.size(), outer = std::exchange(frame, of_macro ? locals.size() : frame)] {
      --scopes;
      locals.resize(size);
      frame = outer;
    });
  }

  std::vector<Value> globals;
  // The variables of the open scopes, innermost last. Those before `frame` are hidden.
  std::vector<std::pair<int, Value>> locals;
  size_t frame = 0;
  int scopes = 0;
  // How many levels of syntax the macros that are running add up to, which bounds the depth of the call stack.
  int nesting = 0;
  // The namespaces and functions that values point to.
  std::deque<Dict> namespaces;
  std::deque<Function> functions;
  Text output;
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_STATE_H_
