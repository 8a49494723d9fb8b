// The methods of Python's strings.

#ifndef SLUICE_TEXT_JINJA_STRINGS_H_
#define SLUICE_TEXT_JINJA_STRINGS_H_

#include <string>
#include <string_view>

#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

// Evaluates `text.name(arguments)`.
Value CallStringMethod(std::string_view name, const Text& text, const Arguments& arguments);

// Evaluates `format % values`, for the conversions %s and %d.
Text FormatWithPercent(const Text& format, const Value& values);

// Returns the offset of the first `needle` in `text` from `from` on, or npos, in time that is linear in their sizes.
size_t Search(std::string_view text, std::string_view needle, size_t from = 0);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_STRINGS_H_
