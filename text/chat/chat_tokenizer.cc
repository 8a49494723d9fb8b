#include "sluice/text/chat/chat_tokenizer.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "sluice/base/file.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/text/chat/spellings.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Mark = Tokenizer::Mark;

constexpr char kWayRound[] = "; set data.chat_template, or give prompt and completion, or input_ids and labels";

absl::StatusOr<Json> ReadIfThere(const fs::path& path) {
  std::error_code ignored;
  return exists(path, ignored) ? ReadJsonObject(path) : Json::object();
}

absl::Status CheckUtf8(std::string_view text) {
  return ValidUtf8Length(text) == text.size() ? absl::OkStatus() : BadInput("the text is not valid UTF-8");
}

// A role beyond the usual ones must be one that the template names.
absl::Status CheckRoles(const std::string& source, Chat& chat) {
  for (int number = 1; OrderedJson& message : chat.messages) {
    const std::string role = message["role"];
    if (role != "system" && role != "user" && role != "assistant" && role != "tool" && role != "ipython" &&
        !absl::StrContains(source, "'" + role + "'") && !absl::StrContains(source, '"' + role + '"')) {
      if (role != "developer")
        return BadInput("message ", number, " has the role ", ToText(OrderedJson(role.substr(0, 60))),
                        ", which is not system, user, assistant or tool");
      message["role"] = "system";
    }
    ++number;
  }
  return absl::OkStatus();
}

absl::StatusOr<Rendering> Render(const std::string& source, const Renderer& renderer, Chat& chat,
                                 bool add_generation_prompt) {
  SLUICE_RETURN_IF_ERROR(CheckRoles(source, chat));
  absl::StatusOr<Rendering> rendering = RenderInBestSpelling(renderer, chat, add_generation_prompt);
  SLUICE_RETURN_IF_ERROR(WithContext(rendering.status(), "the chat template refuses these messages"));
  return rendering;
}

// Removes `affix` from the start or the end of a message's content, and returns whether it was there.
bool Remove(OrderedJson& message, std::string_view affix, bool at_start) {
  if (affix.empty() || !At(message, "content").is_string()) return false;
  std::string_view content = message["content"].get_ref<const std::string&>();
  if (!at_start) content = absl::StripTrailingAsciiWhitespace(content);
  if (!(at_start ? absl::ConsumePrefix(&content, affix) : absl::ConsumeSuffix(&content, affix))) return false;
  message["content"] = std::string(content);
  return true;
}

}  // namespace

std::vector<fs::path> ChatTokenizer::FilesIn(const fs::path& folder) {
  std::vector<fs::path> files = TemplateFilesIn(folder);
  for (const char* name : {"tokenizer.json", "special_tokens_map.json", "config.json", "generation_config.json"})
    files.push_back(folder / name);
  return files;
}

absl::StatusOr<ChatTokenizer> ChatTokenizer::Open(const fs::path& folder, const fs::path& chat_template,
                                                  absl::Time now) {
  ChatTokenizer result;
  result.tokenizer_ = Tokenizer::Bytes();
  result.now_ = now;
  if (!folder.empty()) SLUICE_RETURN_IF_ERROR(result.ReadFolder(folder));
  SLUICE_ASSIGN_OR_RETURN(result.sources_, ReadTemplates(folder, chat_template));
  return result;
}

absl::Status ChatTokenizer::ReadFolder(const fs::path& folder) {
  const fs::path file = folder / "tokenizer.json";
  SLUICE_ASSIGN_OR_RETURN(const Json config, ReadIfThere(folder / "tokenizer_config.json"));
  const absl::StatusOr<std::string> text = ReadFile(file, size_t{64} << 20);
  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = text.ok() ? Tokenizer::Parse(*text, config) : text.status();
  if (!tokenizer.ok()) {
    return BadInput(text.ok() ? file.string() + ": " : "", tokenizer.status().message(),
                    "; give data as tokens instead, such as JSONL with input_ids, or set data.tokenizer to bytes");
  }
  tokenizer_ = *std::move(tokenizer);
  is_bytes_ = false;
  is_legacy_ = config.value("legacy", Json()) != false;
  SLUICE_ASSIGN_OR_RETURN(Json model, ReadIfThere(folder / "config.json"));
  // GPT-2's folder names its EOS token only in config.json.
  if (const Json& id = model["eos_token_id"]; id.is_number_unsigned())
    special_tokens_["eos_token"] = tokenizer_->Decode(id);
  SLUICE_ASSIGN_OR_RETURN(const Json older, ReadIfThere(folder / "special_tokens_map.json"));
  for (const Json* names : {&older, &config}) {
    for (const auto& [name, given] : names->items()) {
      const Json token = given.is_object() && given.contains("content") ? given["content"] : given;
      if (name.ends_with("_token") && token.is_string()) special_tokens_[name] = token.get<std::string>();
    }
  }
  eos_token_id_ = tokenizer_->Find(special_tokens_.value("eos_token", ""));
  SLUICE_ASSIGN_OR_RETURN(Json generation, ReadIfThere(folder / "generation_config.json"));
  for (const Json& id : generation["eos_token_id"]) {
    if (id.is_number_unsigned()) stops_.insert(id.get<int32_t>());
  }
  return absl::OkStatus();
}

ChatTokenizer ChatTokenizer::Clone() const {
  ChatTokenizer clone = *this;
  clone.tokenizer_ = tokenizer_->Clone();
  // Threads that shared a compiled template would contend for the reference counts of its constants.
  clone.prepared_.clear();
  return clone;
}

absl::StatusOr<ChatTokenizer::Prepared*> ChatTokenizer::Prepare(bool has_tools) const {
  const auto source = sources_.find(has_tools && sources_.contains("tool_use") ? "tool_use" : kDefaultTemplate);
  if (source == sources_.end()) return BadInput("the model has no chat template", kWayRound);
  if (!prepared_.contains(source->first)) {
    absl::StatusOr<jinja::Template> compiled = jinja::Template::Compile(source->second.text);
    if (!compiled.ok())
      return BadInput("the chat template in ", source->second.origin, " cannot be used: ", compiled.status().message(),
                      kWayRound);
    prepared_[source->first] = {source->second.text, {*std::move(compiled), special_tokens_, now_}};
  }
  return &prepared_[source->first];
}

// Some templates render nothing without the chat's own tools or variables.
std::optional<TurnMarkers> ChatTokenizer::MarkersOf(Prepared& prepared, const Chat& chat) {
  if (!std::exchange(prepared.probed, true)) prepared.markers = TurnMarkers::Of(prepared.renderer, {});
  return prepared.markers || (chat.tools.empty() && chat.variables.empty()) ? prepared.markers
                                                                            : TurnMarkers::Of(prepared.renderer, chat);
}

bool ChatTokenizer::used_date() const {
  return std::ranges::any_of(prepared_,
                             [](const auto& each) { return each.second.renderer.compiled.Mentions("strftime_now"); });
}

bool ChatTokenizer::changed_since_0_1() const {
  return !is_legacy_ || std::ranges::any_of(prepared_, [](const auto& each) {
    return each.first != kDefaultTemplate || each.second.renderer.compiled.marks_generation();
  });
}

bool ChatTokenizer::StartsWithBos(std::string_view text) const {
  return !tokenizer_->prefix().empty() && text.starts_with(tokenizer_->Decode(tokenizer_->prefix()[0]));
}

bool ChatTokenizer::EndsWithEos(std::string_view text) const {
  return eos_token_id_ && tokenizer_->IsAdded(*eos_token_id_) &&
         absl::StripTrailingAsciiWhitespace(text).ends_with(tokenizer_->Decode(*eos_token_id_));
}

// Returns the id of a marker that is one token wherever it stands.
std::optional<int32_t> ChatTokenizer::WholeToken(std::string_view text) const {
  const std::optional<int32_t> id = tokenizer_->Find(std::string(text));
  return id && tokenizer_->IsAdded(*id) ? id : std::nullopt;
}

std::optional<int32_t> ChatTokenizer::EndOfTurn() const {
  const absl::StatusOr<Prepared*> prepared = Prepare(/*has_tools=*/false);
  return prepared.ok() ? WholeToken(MarkersOf(**prepared, {}).value_or(TurnMarkers()).stop) : std::nullopt;
}

absl::StatusOr<Tokenizer::Encoding> ChatTokenizer::EncodeText(std::string_view text, std::span<const Mark> marks,
                                                              bool starts, bool ends) const {
  SLUICE_RETURN_IF_ERROR(CheckUtf8(text));
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer_->Encode(text, marks, /*continues=*/!starts));
  std::vector<int32_t>& ids = encoding.ids;
  if (const std::span<const int32_t> prefix = tokenizer_->prefix();
      starts && std::ranges::mismatch(prefix, ids).in1 != prefix.end()) {
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
    for (size_t& mark : encoding.marks) mark += prefix.size();
  }
  if (const std::span<const int32_t> suffix = tokenizer_->suffix();
      ends && (ids.size() < suffix.size() || !std::ranges::equal(suffix, std::span(ids).last(suffix.size()))))
    ids.insert(ids.end(), suffix.begin(), suffix.end());
  return encoding;
}

absl::StatusOr<std::vector<int32_t>> ChatTokenizer::EncodePrompt(Chat chat, bool add_generation_prompt) const {
  for (const OrderedJson& message : chat.messages) {
    for (const OrderedJson& text : message)
      SLUICE_RETURN_IF_ERROR(CheckUtf8(text.is_string() ? text.get_ref<const std::string&>() : ""));
  }
  SLUICE_ASSIGN_OR_RETURN(const Prepared* prepared, Prepare(!chat.tools.empty()));
  SLUICE_ASSIGN_OR_RETURN(const Rendering rendering,
                          Render(prepared->source, prepared->renderer, chat, add_generation_prompt));
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer_->Encode(rendering.text(), {}, /*continues=*/false));
  return std::move(encoding.ids);
}

absl::StatusOr<ChatTokenizer::EncodedChat> ChatTokenizer::EncodeChat(Chat chat, Findings& findings) const {
  SLUICE_ASSIGN_OR_RETURN(Prepared * prepared, Prepare(!chat.tools.empty()));
  SLUICE_ASSIGN_OR_RETURN(Rendering rendering,
                          Render(prepared->source, prepared->renderer, chat, /*add_generation_prompt=*/false));
  const std::optional<TurnMarkers> known = MarkersOf(*prepared, chat);
  const TurnMarkers markers = known.value_or(TurnMarkers());
  const std::string bos = special_tokens_.value("bos_token", "");
  bool doubled = rendering.text().starts_with(bos + bos) && Remove(chat.messages[0], bos, /*at_start=*/true);
  for (OrderedJson& message : chat.messages) {
    if (message["role"] == "assistant" && Remove(message, markers.closer, /*at_start=*/false)) doubled = true;
  }
  if (doubled) {
    findings.notes.emplace_back(
        "a message starts or ends with a special token that the chat template adds too; it is written once");
    SLUICE_ASSIGN_OR_RETURN(rendering, Rendering::Of(prepared->renderer, chat, /*add_generation_prompt=*/false));
  }
  findings.faults.insert(findings.faults.end(), rendering.findings().faults.begin(), rendering.findings().faults.end());
  findings.notes.insert(findings.notes.end(), rendering.findings().notes.begin(), rendering.findings().notes.end());
  if (rendering.quotes_structure())
    findings.faults.emplace_back(
        "the arguments of a tool call are a string that is not JSON, which the chat template would quote");

  EncodedChat encoded;
  SLUICE_ASSIGN_OR_RETURN(encoded.turns, FindTurns(prepared->renderer, markers, chat, rendering));
  std::vector<Mark> marks;
  for (const Turn& turn : encoded.turns)
    marks.insert(marks.end(), {{turn.begin, Mark::Rule::kEndedBefore}, {turn.end, Mark::Rule::kStartedBefore}});
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding,
                          tokenizer_->Encode(rendering.text(), marks, /*continues=*/false));
  encoded.ids = std::move(encoding.ids);
  // A model whose template has no closer stops by writing the header of the next turn.
  const bool stops_at_header = known && markers.stop.empty() && !prepared->renderer.compiled.marks_generation();
  for (size_t i = 0; Turn& turn : encoded.turns) {
    const bool empty = turn.begin == turn.end;
    turn.begin = encoding.marks[i++];
    turn.end = empty ? turn.begin : encoding.marks[i];
    ++i;
    if (stops_at_header && turn.end < encoded.ids.size() && stops_.contains(encoded.ids[turn.end])) ++turn.end;
  }
  if (!is_bytes_ && known) NoteStops(chat, markers.stop, encoded, findings);
  return encoded;
}

void ChatTokenizer::NoteStops(const Chat& chat, const std::string& stop, EncodedChat& encoded,
                              Findings& findings) const {
  const std::optional<int32_t> usual = WholeToken(stop);
  if (!usual) {
    if (!stop.empty() || stops_.size() < 2) {
      findings.notes.push_back(absl::StrCat(
          stop.empty() ? "the chat template ends an answer with no marker"
                       : absl::StrCat("the chat template's end marker ", stop, " is not a token of this tokenizer"),
          ", so the model learns no token to stop at; end the turns with eos_token in a data.chat_template"));
    }
    return;
  }
  encoded.stops.insert(*usual);
  // A tool call may end with a token of its own.
  for (const Turn& turn : encoded.turns) {
    const auto ids = std::span(encoded.ids).subspan(turn.begin, turn.end - turn.begin);
    if (!ids.empty() && chat.messages[turn.message].contains("tool_calls") && tokenizer_->IsAdded(ids.back()) &&
        std::ranges::count(ids, *usual) == 0)
      encoded.stops.insert(ids.back());
  }
}

}  // namespace sluice
