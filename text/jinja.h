// The subset of Jinja that chat templates use: if, for and set, over JSON values. Any other feature gives an error that
// names it.

#ifndef SLUICE_TEXT_JINJA_H_
#define SLUICE_TEXT_JINJA_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice::jinja {

// A compiled template, which renders text from a JSON object of variables. Every error is kInvalidArgument.
using Template = std::function<absl::StatusOr<std::string>(const OrderedJson& variables)>;

// Parses a template. Returns kInvalidArgument for a syntax error, an unsupported statement or a source over 64 KiB.
// Unsupported filters, tests, methods and functions are reported only when rendering reaches them.
absl::StatusOr<Template> Compile(std::string_view source);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_H_
