// Turns texts, chats and files of them into a model's prompts, and its completions back into text.

#ifndef SLUICE_DATA_PROMPTS_H_
#define SLUICE_DATA_PROMPTS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/generate_options.h"
#include "sluice/text/chat/chat_tokenizer.h"

namespace sluice {

struct TextPrompt {
  // The text or the list of messages, as the user gave it.
  OrderedJson given;
  std::vector<int32_t> tokens;
  // Its place in a file, for messages.
  std::string place;
};

// It is not thread-safe. Every error is bad input.
class PromptCodec {
 public:
  struct Options {
    // Continues a text as it is, even if the model has a chat template. Otherwise a text is a user's message.
    bool raw = false;
    // The system message of a chat that has none.
    std::string system;
    // Tokens that end a completion, besides those that the tokenizer knows of.
    std::set<int32_t> stops;
    // Like `raw`, but messages are still a chat.
    bool continues_texts = false;
  };

  static absl::StatusOr<PromptCodec> Open(ChatTokenizer tokenizer, Options options);

  bool chats() const { return tokenizer_.has_chat_template() && !options_.raw; }
  // Returns the tokens that end a completion, of those below `vocabulary_size`.
  std::vector<int32_t> StopTokens(int64_t vocabulary_size) const;

  absl::StatusOr<std::vector<int32_t>> EncodeText(const std::string& text) const;
  absl::StatusOr<std::vector<int32_t>> EncodeChat(Chat chat) const;
  // Reads a text file with a prompt on each line, or records that have a prompt, messages or input_ids. An answer that
  // a record has already is left out.
  absl::StatusOr<std::vector<TextPrompt>> Read(const std::filesystem::path& path) const;

  // Returns the bytes of one token of a completion, and the whole text without a stop token.
  std::string Piece(int32_t token, bool first) const;
  std::string Decode(const Completion& completion) const;

 private:
  PromptCodec(ChatTokenizer tokenizer, Options options)
      : tokenizer_(std::move(tokenizer)), options_(std::move(options)) {}

  ChatTokenizer tokenizer_;
  Options options_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_PROMPTS_H_
