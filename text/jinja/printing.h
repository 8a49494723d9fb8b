// Writes values as text, the way that Python's str() and json.dumps() do.

#ifndef SLUICE_TEXT_JINJA_PRINTING_H_
#define SLUICE_TEXT_JINJA_PRINTING_H_

#include <optional>
#include <string>

#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

// Appends what {{ value }} prints.
void Print(const Value& value, Text& out);
// Returns what {{ value }} prints, as a string value.
Value Printed(const Value& value);

// Implements the tojson filter of `transformers`, whose arguments are ensure_ascii, indent, separators and sort_keys.
Text ToJson(const Value& value, const Arguments& arguments);

Text EscapeHtml(const Text& text);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_PRINTING_H_
