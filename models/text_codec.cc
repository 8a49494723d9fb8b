#include "sluice/models/text_codec.h"

#include <utility>

#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/models/hf/hub.h"
#include "sluice/text/chat/chat_tokenizer.h"

namespace sluice {

absl::StatusOr<TextCodec> TextCodec::Open(const std::filesystem::path& model) {
  SLUICE_ASSIGN_OR_RETURN(const std::filesystem::path folder,
                          IsHubName(model.string(), ".") ? FindHubModel(model, /*weights=*/false) : "." / model);
  SLUICE_ASSIGN_OR_RETURN(ChatTokenizer tokenizer, ChatTokenizer::Open(folder));
  TextCodec codec;
  codec.tokenizer_ = std::make_shared<ChatTokenizer>(std::move(tokenizer));
  return codec;
}

absl::StatusOr<std::vector<int32_t>> TextCodec::Encode(const std::string& text) const {
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer_->EncodeText(text));
  return std::move(encoding.ids);
}

absl::StatusOr<std::vector<int32_t>> TextCodec::EncodeChat(std::span<const ChatMessage> messages,
                                                           bool add_generation_prompt) const {
  if (messages.empty()) return BadInput("a chat needs at least one message");
  Chat chat;
  for (const auto& [role, content] : messages) chat.messages.push_back({{"role", role}, {"content", content}});
  return tokenizer_->EncodePrompt(std::move(chat), add_generation_prompt);
}

std::string TextCodec::Decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) text += tokenizer_->tokenizer().Decode(id);
  return text;
}

std::optional<int32_t> TextCodec::eos_token_id() const { return tokenizer_->eos_token_id(); }

}  // namespace sluice
