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

// Reads a Jinja template file as UTF-8. Returns kInvalidArgument if it is not text or is larger than 1 MiB.
absl::StatusOr<std::string> ReadTemplate(const std::filesystem::path& path);

// Tokenizes plain text and chats as AutoTokenizer of `transformers` does. Every error is kInvalidArgument.
class ChatTokenizer {
 public:
  // The files that Open() reads, where they exist.
  static std::vector<std::filesystem::path> FilesIn(const std::filesystem::path& folder);
  // Loads the tokenizer of a Hugging Face model folder. If `folder` is empty, each byte is a token. `chat_template`, if
  // it is not empty, is a file that replaces the folder's chat template.
  static absl::StatusOr<ChatTokenizer> Open(const std::filesystem::path& folder,
                                            const std::filesystem::path& chat_template = {});

  Tokenizer& tokenizer() const { return *tokenizer_; }
  // The id of the EOS token, which ends a document, if the tokenizer has one.
  std::optional<int32_t> eos_token_id() const { return eos_token_id_; }
  // Whether there is a usable chat template.
  bool has_chat_template() const { return render_.ok(); }
  // Returns the ids of the tokens that end an assistant's turn, such as <|im_end|>, if there is a chat template.
  std::vector<int32_t> EndsOfTurn() const;

  // Like Tokenizer::Encode(), but adds the special tokens that the tokenizer puts around a text, such as BOS.
  absl::StatusOr<Tokenizer::Encoding> EncodeText(const std::string& text, std::span<const size_t> marks = {}) const;

  // Returns the ids that apply_chat_template() gives. The result's marks come in pairs: the start and end of each
  // assistant turn, including its end token. `tools` may be null. `add_generation_prompt` is add_generation_prompt: it
  // appends the start of another assistant turn, and the result then has no marks.
  absl::StatusOr<Tokenizer::Encoding> EncodeChat(const OrderedJson& messages, const OrderedJson& tools,
                                                 bool add_generation_prompt) const;

 private:
  void ReadChat(const std::string& source, const std::string& origin);

  std::shared_ptr<Tokenizer> tokenizer_;
  // The special tokens by name, such as bos_token, which become variables of the template.
  OrderedJson special_tokens_ = OrderedJson::object();
  std::optional<int32_t> eos_token_id_;
  // The compiled chat template, or why there is none. The error is reported only when a chat is encoded.
  absl::StatusOr<jinja::Template> render_;
  bool shows_tools_ = false;
  // The strings that may come right before an assistant's turn, and the strings that may end it.
  std::vector<std::string> openers_;
  std::vector<std::string> closers_;
};

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_TOKENIZER_H_
