// Makes the files beside an exported model say how it chats, wherever a server may look.

#ifndef SLUICE_TRAINER_EXPORT_CHAT_FILES_H_
#define SLUICE_TRAINER_EXPORT_CHAT_FILES_H_

#include <cstdint>
#include <set>

#include "absl/status/status.h"
#include "sluice/engine/pipeline.h"
#include "sluice/text/chat/chat_tokenizer.h"
#include "sluice/text/chat/template_files.h"

namespace sluice {

// Puts `templates` in tokenizer_config.json and in files of their own, and removes every other template from `files`.
absl::Status SetTemplates(const TemplateSources& templates, Files& files);

// Adds `stops` to the EOS tokens of generation_config.json, which keeps the model's own.
absl::Status AddStopTokens(const std::set<int32_t>& stops, Files& files);

// Makes the token that ends the assistant's turns the EOS token of config.json and of the tokenizer, unless it is that
// of either already. Many servers read no other.
absl::Status SetEosToEndOfTurn(const ChatTokenizer& tokenizer, const TemplateSources& templates, Files& files);

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXPORT_CHAT_FILES_H_
