#include "sluice/text/jinja/text.h"

#include <algorithm>
#include <map>

namespace sluice::jinja {

void Text::Attribute(int32_t source) {
  charge_.Add(sizeof(Span));
  spans_.push_back({0, bytes_.size(), source});
}

void Text::Append(std::string_view bytes) {
  SpendOnBytes(bytes.size());
  charge_.Add(bytes.size());
  bytes_ += bytes;
}

void Text::Append(const Text& text) {
  Spend(std::ssize(text.spans_));
  charge_.Add(text.spans_.size() * sizeof(Span));
  for (const Span& span : text.spans_)
    spans_.push_back({span.begin + bytes_.size(), span.end + bytes_.size(), span.source, span.quoted});
  Append(text.bytes_);
}

Text Text::Part(size_t begin, size_t end) const {
  Spend(2 + std::ssize(spans_));
  Text part(std::string_view(bytes_).substr(begin, end - begin));
  for (const Span& span : spans_) {
    const size_t first = std::max(span.begin, begin);
    const size_t last = std::min(span.end, end);
    if (first < last || (first == last && (span.begin == span.end || begin == end))) {
      part.charge_.Add(sizeof(Span));
      part.spans_.push_back({first - begin, last - begin, span.source, span.quoted});
    }
  }
  return part;
}

Text Text::Rewritten(absl::FunctionRef<std::string(std::string_view)> rewrite, bool quoted) const {
  Spend(4 * std::ssize(spans_) + std::ssize(bytes_) / 2);
  std::map<size_t, size_t> moved = {{bytes_.size(), 0}};
  for (const Span& span : spans_) moved.insert({{span.begin, 0}, {span.end, 0}});
  Text result;
  for (size_t done = 0; auto& [before, after] : moved) {
    result.Append(rewrite(std::string_view(bytes_).substr(done, before - done)));
    done = before;
    after = result.bytes_.size();
  }
  result.charge_.Add(spans_.size() * sizeof(Span));
  for (const Span& span : spans_)
    result.spans_.push_back({moved[span.begin], moved[span.end], span.source, span.quoted || quoted});
  return result;
}

}  // namespace sluice::jinja
