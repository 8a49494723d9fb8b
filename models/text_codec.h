// A Hugging Face model's tokenizer and chat template, for a program that makes its own batches.

#ifndef SLUICE_MODELS_TEXT_CODEC_H_
#define SLUICE_MODELS_TEXT_CODEC_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

class ChatTokenizer;

struct ChatMessage {
  std::string role;
  std::string content;
};

// A TextCodec is not thread-safe. Every error is bad input, such as text that is not UTF-8.
class TextCodec {
 public:
  // `model` is a folder, or a name on the Hugging Face Hub if there is no such folder.
  static absl::StatusOr<TextCodec> Open(const std::filesystem::path& model);

  // Returns the ids that `tokenizer(text)` gives in `transformers`.
  absl::StatusOr<std::vector<int32_t>> Encode(const std::string& text) const;
  // Returns the ids that `apply_chat_template()` gives.
  absl::StatusOr<std::vector<int32_t>> EncodeChat(std::span<const ChatMessage> messages,
                                                  bool add_generation_prompt) const;
  // Returns the tokens' bytes, which may end inside a character.
  std::string Decode(std::span<const int32_t> ids) const;
  std::optional<int32_t> eos_token_id() const;

 private:
  std::shared_ptr<const ChatTokenizer> tokenizer_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_TEXT_CODEC_H_
