// A model folder's tokenizer, its special tokens and its chat template.

#ifndef SLUICE_TEXT_CHAT_TOKENIZER_H_
#define SLUICE_TEXT_CHAT_TOKENIZER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/text/jinja.h"
#include "sluice/text/tokenizer.h"

namespace sluice {

// The text of a Jinja file.
absl::StatusOr<std::string> ReadTemplate(const std::filesystem::path& path);

// Every failure is bad input.
class ChatTokenizer {
 public:
  // The files that Open() reads, where they exist.
  static std::vector<std::filesystem::path> FilesIn(const std::filesystem::path& folder);
  // Without a folder, each byte is a token. `chat_template`, if it is not empty, is a file that replaces the folder's.
  static absl::StatusOr<ChatTokenizer> Open(const std::filesystem::path& folder,
                                            const std::filesystem::path& chat_template = {});

  Tokenizer& tokenizer() const { return *tokenizer_; }
  // That which ends a document.
  std::optional<int32_t> end_token() const { return end_token_; }
  bool has_chat() const { return render_.ok(); }
  // Those that end the assistant's turn, if it has a chat.
  std::vector<int32_t> EndsOfTurn() const;

  // With what the tokenizer puts around a text.
  absl::StatusOr<Tokenizer::Encoding> EncodeText(const std::string& text, std::span<const size_t> marks = {}) const;

  // The ids of apply_chat_template(). Its marks come in pairs, around each of the assistant's turns and its end token.
  // `tools` may be null. `to_answer` adds the start of another turn, and gives no marks.
  absl::StatusOr<Tokenizer::Encoding> EncodeChat(const OrderedJson& messages, const OrderedJson& tools,
                                                 bool to_answer) const;

 private:
  void ReadChat(const std::string& source, const std::string& origin);

  std::shared_ptr<Tokenizer> tokenizer_;
  // Such as bos_token, for the template.
  OrderedJson special_tokens_ = OrderedJson::object();
  std::optional<int32_t> end_token_;
  // A failure matters only to one who has messages.
  absl::StatusOr<jinja::Template> render_;
  bool shows_tools_ = false;
  // What may stand before an assistant's turn, and what may end it.
  std::vector<std::string> openers_;
  std::vector<std::string> closers_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_TOKENIZER_H_
