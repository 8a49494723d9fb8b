// A string that remembers which of its parts came from which of the template's inputs.

#ifndef SLUICE_TEXT_JINJA_TEXT_H_
#define SLUICE_TEXT_JINJA_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "sluice/text/jinja/budget.h"

namespace sluice::jinja {

// The bytes [begin, end) of a Text. An empty input leaves an empty span.
struct Span {
  // The source of what a {% generation %} block wrote. Such a span may hold others.
  static constexpr int32_t kGenerated = -1;

  size_t begin;
  size_t end;
  // The number that the caller gave to the input.
  int32_t source;
  // Whether the input was written as a string literal, as by the tojson filter.
  bool quoted = false;
};

class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes) { Append(bytes); }

  const std::string& bytes() const { return bytes_; }
  const absl::InlinedVector<Span, 1>& spans() const { return spans_; }

  // Marks all of the text as coming from `source`.
  void Attribute(int32_t source);
  void Append(std::string_view bytes);
  void Append(const Text& text);
  // Returns the bytes [begin, end).
  Text Part(size_t begin, size_t end) const;
  // Returns the text after `rewrite`, which is applied to pieces that are cut between characters.
  Text Rewritten(absl::FunctionRef<std::string(std::string_view)> rewrite, bool quoted = false) const;

  // Set by the safe and escape filters. Python escapes HTML in a plain string that is added to such a one.
  bool is_markup = false;

 private:
  std::string bytes_;
  absl::InlinedVector<Span, 1> spans_;
  Charge charge_{sizeof(Text)};
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_TEXT_H_
