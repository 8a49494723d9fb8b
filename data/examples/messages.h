// Reads the many spellings of a conversation (OpenAI's, ShareGPT's, Alpaca's) into the one that chat templates take.

#ifndef SLUICE_DATA_EXAMPLES_MESSAGES_H_
#define SLUICE_DATA_EXAMPLES_MESSAGES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/examples/fields.h"
#include "sluice/text/chat/chat.h"

namespace sluice {

struct Conversation {
  Chat chat;
  // For each message, whether the data says not to train on it.
  std::vector<bool> masked;
  // How many of the messages belong to the prompt of a prompt and completion.
  size_t prompt_size = 0;
  // Whether the record has nothing but roles and contents, in the spelling that templates take.
  bool is_plain = true;
};

struct MessageKeys {
  // The keys that hold a message's role and content, if data.columns names them.
  std::string role;
  std::string content;
  // The keys to read past.
  std::vector<std::string> ignored;
};

enum class ChatShape : uint8_t { kMessages, kPromptAndCompletion, kAlpaca };

// Takes the fields of a conversation out of `fields`. `padded` says that any null may be mere padding.
absl::StatusOr<Conversation> ReadConversation(Fields& fields, ChatShape shape, const MessageKeys& keys, bool padded,
                                              Findings& findings);

}  // namespace sluice

#endif  // SLUICE_DATA_EXAMPLES_MESSAGES_H_
