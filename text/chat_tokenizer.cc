#include "sluice/text/chat_tokenizer.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Json> ReadIfThere(const fs::path& path) {
  std::error_code ignored;
  return exists(path, ignored) ? ReadJsonObject(path) : Json::object();
}

// Returns the default template, given chat_template of tokenizer_config.json: a string or a list of named templates.
std::string DefaultTemplate(const Json& given) {
  if (given.is_string()) return given;
  for (const Json& each : given) {
    if (each.is_object() && each.value("name", Json()) == "default")
      return DefaultTemplate(each.value("template", Json()));
  }
  return "";
}

// Returns the earliest offset at which one of `markers` ends, searching from `from`, or npos if none is found.
size_t EndOfFirst(const std::string& text, size_t from, const std::vector<std::string>& markers) {
  size_t end = std::string::npos;
  for (const std::string& marker : markers) {
    if (const size_t place = text.find(marker, from); place != std::string::npos)
      end = std::min(end, place + marker.size());
  }
  return end;
}

absl::Status CheckMessages(const OrderedJson& messages) {
  if (!messages.is_array() || messages.empty()) return BadInput("messages must be a list of at least one");
  for (int number = 1; const OrderedJson& message : messages) {
    const OrderedJson role = message.is_object() ? message.value("role", OrderedJson()) : nullptr;
    if (role != "system" && role != "user" && role != "assistant" && role != "tool" && role != "ipython")
      return BadInput("message ", number, " has the role ", role.dump(),
                      ", which is not system, user, assistant or tool");
    if (!message.value("content", OrderedJson()).is_string() && !message.contains("tool_calls"))
      return BadInput("message ", number, " needs a content that is text");
    ++number;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadTemplate(const fs::path& path) {
  std::string text;
  SLUICE_RETURN_IF_ERROR(ForEachBlock(path, [&](std::string_view block, int64_t) {
    text += block;
    return text.size() > (1 << 20) ? BadInput(path.string(), ": too large for a template") : absl::OkStatus();
  }));
  return text;
}

std::vector<fs::path> ChatTokenizer::FilesIn(const fs::path& folder) {
  return {folder / "tokenizer.json", folder / "tokenizer_config.json", folder / "special_tokens_map.json",
          folder / "chat_template.jinja", folder / "config.json"};
}

absl::StatusOr<ChatTokenizer> ChatTokenizer::Open(const fs::path& folder, const fs::path& chat_template) {
  ChatTokenizer result;
  result.tokenizer_ = Tokenizer::Bytes();
  Json config = Json::object();
  std::error_code ignored;
  if (!folder.empty()) {
    const fs::path file = folder / "tokenizer.json";
    SLUICE_ASSIGN_OR_RETURN(config, ReadIfThere(folder / "tokenizer_config.json"));
    const absl::StatusOr<std::string> text = ReadFile(file, size_t{64} << 20);
    absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer =
        text.ok() ? Tokenizer::Parse(*text, config["added_tokens_decoder"]) : text.status();
    if (!tokenizer.ok()) {
      return BadInput(text.ok() ? file.string() + ": " : "", tokenizer.status().message(),
                      "; give data as tokens instead, such as JSONL with input_ids, or set data.tokenizer to bytes");
    }
    result.tokenizer_ = *std::move(tokenizer);
    SLUICE_ASSIGN_OR_RETURN(Json older, ReadIfThere(folder / "special_tokens_map.json"));
    SLUICE_ASSIGN_OR_RETURN(Json model, ReadIfThere(folder / "config.json"));
    for (const std::string name : {"bos", "eos", "unk", "pad"}) {
      Json token = config[name + "_token"].is_null() ? older[name + "_token"] : config[name + "_token"];
      if (token.is_object()) token = Json(token["content"]);
      // GPT-2's folder names its EOS token only in config.json.
      if (const Json& id = model[name + "_token_id"]; name == "eos" && token.is_null() && id.is_number_unsigned())
        token = result.tokenizer_->Decode(id);
      if (token.is_string()) result.special_tokens_[name + "_token"] = token.get<std::string>();
    }
    result.eos_token_id_ = result.tokenizer_->Find(result.special_tokens_.value("eos_token", ""));
  }
  const fs::path file = chat_template.empty() && !folder.empty() ? folder / "chat_template.jinja" : chat_template;
  if (!chat_template.empty() || exists(file, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(const std::string source, ReadTemplate(file));
    result.ReadChat(source, file);
  } else {
    result.ReadChat(DefaultTemplate(config["chat_template"]), folder / "tokenizer_config.json");
  }
  return result;
}

void ChatTokenizer::ReadChat(const std::string& source, const std::string& origin) {
  constexpr char kWayRound[] = "; set data.chat_template, or give prompt and completion, or input_ids and labels";
  if (absl::StrContains(source, "<|im_start|>")) {
    openers_ = {"<|im_start|>assistant\n"};
    closers_ = {"<|im_end|>"};
  } else if (absl::StrContains(source, "<|start_header_id|>")) {
    openers_ = {"<|start_header_id|>assistant<|end_header_id|>\n\n"};
    closers_ = {"<|eot_id|>", "<|eom_id|>"};
  } else if (absl::StrContains(source, "[/INST]")) {
    openers_ = {"[/INST]", "[/TOOL_RESULTS]"};
    closers_ = {special_tokens_.value("eos_token", "</s>")};
  } else {
    render_ = source.empty() ? BadInput("the model has no chat template", kWayRound)
                             : BadInput("the chat template in ", origin,
                                        " is not of the ChatML, Llama 3 or Mistral kind", kWayRound);
    return;
  }
  shows_tools_ = absl::StrContains(source, "tools");
  render_ = jinja::Compile(source);
  if (!render_.ok())
    render_ = BadInput("the chat template in ", origin, " cannot be used: ", render_.status().message(), kWayRound);
}

std::vector<int32_t> ChatTokenizer::EndsOfTurn() const {
  std::vector<int32_t> ids;
  for (const std::string& closer : closers_) {
    if (const std::optional<int32_t> id = tokenizer_->Find(closer)) ids.push_back(*id);
  }
  return ids;
}

absl::StatusOr<Tokenizer::Encoding> ChatTokenizer::EncodeText(const std::string& text,
                                                              std::span<const size_t> marks) const {
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer_->Encode(text, marks, /*continues=*/false));
  encoding.ids.insert(encoding.ids.begin(), tokenizer_->prefix().begin(), tokenizer_->prefix().end());
  encoding.ids.insert(encoding.ids.end(), tokenizer_->suffix().begin(), tokenizer_->suffix().end());
  for (size_t& mark : encoding.marks) mark += tokenizer_->prefix().size();
  return encoding;
}

absl::StatusOr<Tokenizer::Encoding> ChatTokenizer::EncodeChat(const OrderedJson& messages, const OrderedJson& tools,
                                                              bool add_generation_prompt) const {
  SLUICE_RETURN_IF_ERROR(render_.status());
  SLUICE_RETURN_IF_ERROR(CheckMessages(messages));
  if (!tools.empty() && !shows_tools_)
    return BadInput("the example has tools, but the chat template does not render tools; set data.chat_template");
  OrderedJson variables = special_tokens_;
  variables["messages"] = messages;
  variables["tools"] = tools;
  variables["documents"] = nullptr;
  variables["add_generation_prompt"] = add_generation_prompt;
  const absl::StatusOr<std::string> text = (*render_)(variables);
  SLUICE_RETURN_IF_ERROR(WithContext(text.status(), "the chat template refuses these messages"));
  std::vector<size_t> marks;
  for (size_t start = 0; !add_generation_prompt && (start = EndOfFirst(*text, start, openers_)) != std::string::npos;) {
    if (std::string_view(*text).substr(start).starts_with("[TOOL_RESULTS]")) continue;
    const size_t end = EndOfFirst(*text, start, closers_);
    // An opener may have no closer: Mistral's also follows an unanswered question, and some templates always open
    // another turn.
    if (end != std::string::npos) marks.insert(marks.end(), {start, end});
  }
  const auto turns =
      std::ranges::count_if(messages, [](const OrderedJson& message) { return message["role"] == "assistant"; });
  if (!add_generation_prompt && (std::ssize(marks) != 2 * turns || !std::ranges::is_sorted(marks)))
    return BadInput("cannot locate the assistant's turns; does a message contain the chat template's special tokens?");
  return tokenizer_->Encode(*text, marks, /*continues=*/false);
}

}  // namespace sluice
