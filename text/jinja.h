// The part of Jinja that chat templates use: if, for and set, over JSON values. The rest is refused by name.

#ifndef SLUICE_TEXT_JINJA_H_
#define SLUICE_TEXT_JINJA_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice::jinja {

// From an object of variables to the text. Every failure is bad input.
using Template = std::function<absl::StatusOr<std::string>(const OrderedJson& variables)>;

absl::StatusOr<Template> Compile(std::string_view source);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_H_
