// A conversation, and what can be found wrong with an example.

#ifndef SLUICE_TEXT_CHAT_CHAT_H_
#define SLUICE_TEXT_CHAT_CHAT_H_

#include <string>
#include <vector>

#include "sluice/base/json.h"

namespace sluice {

// The inputs of apply_chat_template() in `transformers`. Objects keep their keys in order, because templates print them
// in that order.
struct Chat {
  // A list of objects, each with a role that is a string.
  OrderedJson messages = OrderedJson::array();
  // A list, or null.
  OrderedJson tools;
  // Further variables for the template, such as enable_thinking or documents.
  OrderedJson variables = OrderedJson::object();
};

// Parts of an example that do not reach the model as they were given.
struct Findings {
  // Those that make the example unfit to train on, unless the user says otherwise.
  std::vector<std::string> faults;
  // Those that deserve a warning. The same cause always has the same text, so that it can be counted.
  std::vector<std::string> notes;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_CHAT_H_
