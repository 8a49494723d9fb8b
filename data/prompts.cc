#include "sluice/data/prompts.h"

#include <algorithm>
#include <random>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/data/examples/messages.h"
#include "sluice/data/formats/formats.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using enum Field;

constexpr size_t kMaxFileBytes = size_t{256} << 20;

absl::Status TooLarge(const fs::path& path) {
  return BadInput(path.string(), ": a file of prompts may hold at most 256 MiB");
}

absl::StatusOr<TextPrompt> FromRecord(const PromptCodec& codec, Columns& columns, Record record) {
  if (!record.json.empty()) {
    SLUICE_ASSIGN_OR_RETURN(record.value, ParseOrderedJson(record.json));
  }
  if (record.value.is_string()) record.value = {{"prompt", record.value}};
  if (!record.value.is_object()) return BadInput("expected a JSON object");
  Findings of_training;
  Fields fields = columns.Read(std::move(record.value), of_training);
  TextPrompt prompt;
  if (fields.Has(kInputIds)) {
    SLUICE_ASSIGN_OR_RETURN(prompt.given, fields.TakeStructure(kInputIds));
    prompt.tokens = IntegersOf(prompt.given).value_or(std::vector<int32_t>());
    if (prompt.tokens.empty()) return BadInput("input_ids must be a list of whole numbers");
    return prompt;
  }
  if (!fields.Has(kPrompt) && !fields.Has(kMessages) && !fields.Has(kInstruction)) fields[kPrompt] = fields.Take(kText);
  if (fields.Has(kPrompt) && fields[kPrompt].is_string() && !fields.Has(kMessages) && !fields.Has(kSystem) &&
      !fields.Has(kTools)) {
    prompt.given = fields[kPrompt];
    SLUICE_ASSIGN_OR_RETURN(prompt.tokens, codec.EncodeText(prompt.given));
    return prompt;
  }
  if (!fields.Has(kPrompt) && !fields.Has(kMessages) && !fields.Has(kInstruction))
    return BadInput("a record needs a prompt, messages, an instruction, a text or input_ids, but this has ",
                    fields.description().empty() ? "nothing" : fields.description());
  fields[kCompletion] = fields[kOutput] = "";
  const ChatShape shape = fields.Has(kMessages) ? ChatShape::kMessages
                          : fields.Has(kPrompt) ? ChatShape::kPromptAndCompletion
                                                : ChatShape::kAlpaca;
  SLUICE_ASSIGN_OR_RETURN(Conversation conversation, ReadConversation(fields, shape, {}, record.padded, of_training));
  OrderedJson& messages = conversation.chat.messages;
  if (messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
  prompt.given = messages;
  SLUICE_ASSIGN_OR_RETURN(prompt.tokens, codec.EncodeChat(std::move(conversation.chat)));
  return prompt;
}

// Passes each line that is not blank to `take`, as a record.
absl::Status ReadLines(const fs::path& path, absl::FunctionRef<absl::Status(Record)> take) {
  std::string text;
  SLUICE_RETURN_IF_ERROR(ForEachBlock(path, [&](std::string_view block, int64_t) {
    return (text += block).size() > kMaxFileBytes ? TooLarge(path) : absl::OkStatus();
  }));
  absl::StrReplaceAll({{"\r\n", "\n"}}, &text);
  for (int64_t number = 0; const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    ++number;
    if (!absl::StripAsciiWhitespace(line).empty()) SLUICE_RETURN_IF_ERROR(take({.place = {number}, .value = line}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PromptCodec> PromptCodec::Open(ChatTokenizer tokenizer, Options options) {
  PromptCodec codec(std::move(tokenizer), std::move(options));
  if (!codec.chats() && !codec.options_.system.empty())
    return BadInput("--system needs a model with a chat template, and no --raw");
  return codec;
}

std::vector<int32_t> PromptCodec::StopTokens(int64_t vocabulary_size) const {
  std::set<int32_t> stops = options_.stops;
  for (const std::optional<int32_t> end :
       {tokenizer_.eos_token_id(), chats() ? tokenizer_.EndOfTurn() : std::nullopt}) {
    if (end) stops.insert(*end);
  }
  std::erase_if(stops, [&](int32_t token) { return token < 0 || token >= vocabulary_size; });
  return {stops.begin(), stops.end()};
}

absl::StatusOr<std::vector<int32_t>> PromptCodec::EncodeText(const std::string& text) const {
  if (chats() && !options_.continues_texts)
    return EncodeChat({OrderedJson::array({{{"role", "user"}, {"content", text}}})});
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer_.EncodeText(text));
  if (const std::optional<int32_t> end = tokenizer_.eos_token_id(); encoding.ids.empty() && end) encoding.ids = {*end};
  if (encoding.ids.empty()) return BadInput("the prompt is empty");
  return std::move(encoding.ids);
}

absl::StatusOr<std::vector<int32_t>> PromptCodec::EncodeChat(Chat chat) const {
  if (!chats()) return BadInput("a chat needs a model with a chat template", options_.raw ? ", and no --raw" : "");
  if (chat.messages.empty()) return BadInput("it has no message before the answer");
  if (!options_.system.empty() && chat.messages[0]["role"] != "system")
    chat.messages.insert(chat.messages.begin(), OrderedJson{{"role", "system"}, {"content", options_.system}});
  return tokenizer_.EncodePrompt(std::move(chat), /*add_generation_prompt=*/true);
}

absl::StatusOr<std::vector<TextPrompt>> PromptCodec::Read(const fs::path& path) const {
  SLUICE_ASSIGN_OR_RETURN(const DataFile file, DataFile::Open(path, "auto"));
  Columns columns({}, {});
  std::vector<TextPrompt> prompts;
  size_t bytes = 0;
  const auto take = [&](Record record) {
    bytes += record.bytes;
    if (bytes > kMaxFileBytes) return TooLarge(path);
    const std::string place = record.place.In(path);
    absl::StatusOr<TextPrompt> prompt = FromRecord(*this, columns, std::move(record));
    if (!prompt.ok()) return WithContext(prompt.status(), place);
    prompts.emplace_back(*std::move(prompt)).place = place;
    return absl::OkStatus();
  };
  if (file.format->kind == DataFormat::Kind::kRecords) {
    std::error_code ignored;
    const fs::path scratch =
        fs::temp_directory_path(ignored) / absl::StrCat("sluice-prompts-", absl::Hex(std::random_device()()));
    const absl::Cleanup clean = [&] { remove_all(scratch, ignored); };
    ProgressMeter meter("Reading " + path.filename().string(), 0);
    const auto count_known = [&](const std::vector<std::string>& names) { return columns.CountKnown(names); };
    SLUICE_RETURN_IF_ERROR(file.format->read(path, {take, count_known, meter, scratch}));
  } else {
    SLUICE_RETURN_IF_ERROR(ReadLines(path, take));
  }
  if (prompts.empty()) return BadInput(path.string(), ": holds no prompt");
  return prompts;
}

std::string PromptCodec::Piece(int32_t token, bool first) const {
  const std::string piece = tokenizer_.tokenizer().Decode(token);
  return piece.substr(chats() && !options_.continues_texts && first && piece.starts_with(' ') ? 1 : 0);
}

std::string PromptCodec::Decode(const Completion& completion) const {
  std::string text;
  for (size_t i = 0; i + (completion.stopped ? 1 : 0) < completion.tokens.size(); ++i)
    text += Piece(completion.tokens[i], i == 0);
  return text;
}

}  // namespace sluice
