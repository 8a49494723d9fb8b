// The filters and tests of Jinja.

#ifndef SLUICE_TEXT_JINJA_FILTERS_H_
#define SLUICE_TEXT_JINJA_FILTERS_H_

#include <string_view>

#include "sluice/text/jinja/value.h"

namespace sluice::jinja {

// Evaluates `value | name(arguments)`.
Value Filter(std::string_view name, const Value& value, const Arguments& arguments);
// Evaluates `value is name(arguments)`.
bool Test(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_FILTERS_H_
