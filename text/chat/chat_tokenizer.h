// A model folder's tokenizer, its special tokens and its chat templates.

#ifndef SLUICE_TEXT_CHAT_CHAT_TOKENIZER_H_
#define SLUICE_TEXT_CHAT_CHAT_TOKENIZER_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "sluice/base/json.h"
#include "sluice/text/chat/chat.h"
#include "sluice/text/chat/rendering.h"
#include "sluice/text/chat/template_files.h"
#include "sluice/text/chat/turns.h"
#include "sluice/text/tokenizer.h"

namespace sluice {

// Tokenizes plain text and chats as AutoTokenizer of `transformers` does. It is not thread-safe. Every error is
// kInvalidArgument.
class ChatTokenizer {
 public:
  struct EncodedChat {
    std::vector<int32_t> ids;
    // The assistant's turns, in tokens.
    std::vector<Turn> turns;
    // The tokens with which the assistant stops, as far as the chat shows them.
    std::set<int32_t> stops;
  };

  // The files that Open() reads, where they exist.
  static std::vector<std::filesystem::path> FilesIn(const std::filesystem::path& folder);
  // Loads the tokenizer of a Hugging Face model folder. If `folder` is empty, each byte is a token. `chat_template`, if
  // it is not empty, is a file that replaces the folder's chat templates. A template that prints the date takes `now`.
  static absl::StatusOr<ChatTokenizer> Open(const std::filesystem::path& folder,
                                            const std::filesystem::path& chat_template = {},
                                            absl::Time now = absl::Now());
  // Returns a tokenizer for another thread.
  ChatTokenizer Clone() const;

  Tokenizer& tokenizer() const { return *tokenizer_; }
  // The id of the EOS token, which ends a document, if the tokenizer has one.
  std::optional<int32_t> eos_token_id() const { return eos_token_id_; }
  bool has_chat_template() const { return sources_.contains(kDefaultTemplate); }
  // Whether a chat has been rendered with a template that asks for the date.
  bool used_date() const;
  // Whether the tokenizer, or a template that has been used, has a feature that Sluice 0.1 ignored.
  bool changed_since_0_1() const;
  bool StartsWithBos(std::string_view text) const;
  // White space after the EOS token does not count.
  bool EndsWithEos(std::string_view text) const;
  // Returns the id of the token that ends the assistant's answer, such as <|im_end|>, if the chat template has one.
  std::optional<int32_t> EndOfTurn() const;

  // Like Tokenizer::Encode(), but adds the special tokens that the tokenizer puts around a text, such as BOS, unless
  // the text has them. For a piece of a longer text, `starts` and `ends` say whether it is the first and the last.
  absl::StatusOr<Tokenizer::Encoding> EncodeText(std::string_view text, std::span<const Tokenizer::Mark> marks = {},
                                                 bool starts = true, bool ends = true) const;
  // Returns the ids that apply_chat_template() gives for a prompt or a whole chat, with no regard to turns.
  absl::StatusOr<std::vector<int32_t>> EncodePrompt(Chat chat, bool add_generation_prompt) const;
  // Encodes a chat to train on, and adds to `findings` whatever the template leaves out.
  absl::StatusOr<EncodedChat> EncodeChat(Chat chat, Findings& findings) const;

 private:
  struct Prepared {
    std::string source;
    Renderer renderer;
    // The markers without any tools or variables, once they have been needed.
    bool probed = false;
    std::optional<TurnMarkers> markers;
  };

  absl::Status ReadFolder(const std::filesystem::path& folder);
  absl::StatusOr<Prepared*> Prepare(bool has_tools) const;
  static std::optional<TurnMarkers> MarkersOf(Prepared& prepared, const Chat& chat);
  std::optional<int32_t> WholeToken(std::string_view text) const;
  void NoteStops(const Chat& chat, const std::string& stop, EncodedChat& encoded, Findings& findings) const;

  std::shared_ptr<Tokenizer> tokenizer_;
  bool is_bytes_ = true;
  bool is_legacy_ = true;
  // The special tokens by name, such as bos_token, which become variables of the template.
  OrderedJson special_tokens_ = OrderedJson::object();
  std::optional<int32_t> eos_token_id_;
  // The tokens at which the model's generation_config.json stops.
  std::set<int32_t> stops_;
  TemplateSources sources_;
  absl::Time now_;
  // The templates that have been compiled, by name.
  mutable std::map<std::string, Prepared> prepared_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_CHAT_TOKENIZER_H_
