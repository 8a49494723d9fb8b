// One run of a chat template, with the origin of each part of its output.

#ifndef SLUICE_TEXT_CHAT_RENDERING_H_
#define SLUICE_TEXT_CHAT_RENDERING_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/text/chat/chat.h"
#include "sluice/text/jinja/template.h"

namespace sluice {

// What a chat is rendered with.
struct Renderer {
  jinja::Template compiled;
  // The special tokens by name, such as bos_token.
  OrderedJson special_tokens;
  // The time that the template takes for the present.
  absl::Time now;
};

class Rendering {
 public:
  // Bytes of the text that were copied from one message, or with a `message` of -1 from another input.
  struct Piece {
    size_t begin;
    size_t end;
    int message;
  };

  // Fails with kInvalidArgument if the template does.
  static absl::StatusOr<Rendering> Of(const Renderer& renderer, const Chat& chat, bool add_generation_prompt);

  std::string_view text() const { return text_.bytes(); }
  // In the order of the text. What lies between them, roles included, is the template's own text.
  const std::vector<Piece>& pieces() const { return pieces_; }
  // What {% generation %} blocks wrote, in order.
  const std::vector<Piece>& generated() const { return generated_; }
  // Returns the text after the last piece.
  std::string_view Tail() const { return text().substr(pieces_.empty() ? 0 : pieces_.back().end); }

  // What the template left out.
  const Findings& findings() const { return findings_; }
  // Whether the template wrote, as a string literal, what it should have read: content parts, or arguments in a string.
  bool quotes_structure() const { return quotes_structure_; }

 private:
  jinja::Text text_;
  std::vector<Piece> pieces_;
  std::vector<Piece> generated_;
  Findings findings_;
  bool quotes_structure_ = false;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_RENDERING_H_
