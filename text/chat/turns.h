// Finds the assistant's turns in a rendered chat. Only the template's own text is searched, so no message can imitate
// a marker.

#ifndef SLUICE_TEXT_CHAT_TURNS_H_
#define SLUICE_TEXT_CHAT_TURNS_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/text/chat/chat.h"
#include "sluice/text/chat/rendering.h"

namespace sluice {

// The bytes that the model should learn to write for one assistant message. A message may have several such stretches.
struct Turn {
  size_t begin;
  size_t end;
  int message;
};

// What a template writes around an ordinary assistant message, as seen by rendering a short chat.
struct TurnMarkers {
  // Renders with the tools and variables of `like`. Returns nullopt if the template renders no such chat.
  static std::optional<TurnMarkers> Of(const Renderer& renderer, const Chat& like);

  // The text after which the model starts to write, such as "<|im_start|>assistant\n".
  std::string header;
  // The text with which the model ends a turn, such as "<|im_end|>", if all turns end alike.
  std::string closer;
  // The marker at the end of a chat's last turn, which a server should stop at.
  std::string stop;
};

// Returns the turns in the order of the text: those that {% generation %} blocks mark, if the template has any, and
// otherwise each assistant message with what the template writes between its header and its end.
absl::StatusOr<std::vector<Turn>> FindTurns(const Renderer& renderer, const TurnMarkers& markers, const Chat& chat,
                                            const Rendering& rendering);

// Returns the marker in angle or square brackets that `text` starts with, or nothing.
std::string_view LeadingMarker(std::string_view text);

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_TURNS_H_
