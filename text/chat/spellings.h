// Finds the spelling of a chat that a template understands. Templates disagree on whether content may be a list of
// parts, whether a call's arguments are an object or a JSON string, and whether a call is wrapped in "function".

#ifndef SLUICE_TEXT_CHAT_SPELLINGS_H_
#define SLUICE_TEXT_CHAT_SPELLINGS_H_

#include "absl/status/statusor.h"
#include "sluice/text/chat/chat.h"
#include "sluice/text/chat/rendering.h"

namespace sluice {

inline bool IsEmptyString(const OrderedJson& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

// Renders `chat` as it is, or if the template refuses, drops or misreads that, in another spelling, which then replaces
// it. If no spelling is flawless, returns the one with the fewest faults.
absl::StatusOr<Rendering> RenderInBestSpelling(const Renderer& renderer, Chat& chat, bool add_generation_prompt);

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_SPELLINGS_H_
