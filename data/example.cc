#include "sluice/data/example.h"

#include <algorithm>
#include <span>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

// Returns an example whose labels are masked outside `spans`, which holds pairs of token indices [start, end).
Example Trained(std::vector<int32_t> ids, std::span<const size_t> spans) {
  Example example{.labels = std::vector(ids.size(), kIgnoredLabel)};
  for (; !spans.empty(); spans = spans.subspan(2)) {
    for (size_t i = spans[0]; i < spans[1]; ++i) example.labels[i] = ids[i];
  }
  example.ids = std::move(ids);
  return example;
}

absl::StatusOr<std::vector<int32_t>> Numbers(const Json& record, const char* key, bool may_skip) {
  const Json& list = record[key];
  const auto fits = [&](const Json& item) {
    return item.is_number_unsigned() ? item.get<uint64_t>() <= INT32_MAX : may_skip && item == kIgnoredLabel;
  };
  if (!list.is_array() || !std::ranges::all_of(list, fits))
    return BadInput(key, " must be a list of whole numbers from 0", may_skip ? ", or -100" : "");
  return list.get<std::vector<int32_t>>();
}

absl::StatusOr<Example> FromIds(const Json& record) {
  Example example;
  SLUICE_ASSIGN_OR_RETURN(example.ids, Numbers(record, "input_ids", /*may_skip=*/false));
  SLUICE_ASSIGN_OR_RETURN(example.labels,
                          Numbers(record, record.contains("labels") ? "labels" : "input_ids", /*may_skip=*/true));
  if (example.labels.size() != example.ids.size())
    return BadInput("it has ", example.ids.size(), " input_ids, but ", example.labels.size(), " labels");
  if (!record.contains("attention_mask")) return example;
  SLUICE_ASSIGN_OR_RETURN(const std::vector<int32_t> mask, Numbers(record, "attention_mask", /*may_skip=*/false));
  const auto kept = std::ranges::count(mask, 1);
  if (mask.size() != example.ids.size() || std::ranges::find(mask, 0) != mask.begin() + kept)
    return BadInput("attention_mask may only mark padding at the end; leave the padding out");
  example.ids.resize(kept);
  example.labels.resize(kept);
  return example;
}

absl::StatusOr<Example> FromText(const ChatTokenizer& chat_tokenizer, const std::string& prompt,
                                 const std::string& completion) {
  if (prompt.empty() && completion.empty()) return Example();
  const size_t mark = prompt.size();
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, chat_tokenizer.EncodeText(prompt + completion, {&mark, 1}));
  const std::optional<int32_t> end = chat_tokenizer.eos_token_id();
  if (end && (encoding.ids.empty() || encoding.ids.back() != *end)) encoding.ids.push_back(*end);
  encoding.marks.push_back(encoding.ids.size());
  return Trained(std::move(encoding.ids), encoding.marks);
}

// `record` keeps its keys in order, because the chat template prints a tool's keys in that order.
absl::StatusOr<Example> FromChat(const ChatTokenizer& chat_tokenizer, OrderedJson record) {
  OrderedJson messages = record["messages"];
  int64_t untrained = 0;
  if (messages.is_null()) {
    messages = record["prompt"];
    untrained = std::ranges::count_if(
        messages, [](const OrderedJson& each) { return each.contains("role") && each["role"] == "assistant"; });
    messages.insert(messages.end(), record["completion"].begin(), record["completion"].end());
  }
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding,
                          chat_tokenizer.EncodeChat(messages, record["tools"], /*add_generation_prompt=*/false));
  if (std::ssize(encoding.marks) <= 2 * untrained) return BadInput("it has no assistant message to train on");
  return Trained(std::move(encoding.ids), std::span(encoding.marks).subspan(2 * untrained));
}

}  // namespace

absl::StatusOr<Example> Example::Parse(std::string_view line,
                                       const std::function<absl::StatusOr<const ChatTokenizer*>()>& chat_tokenizer) {
  if (absl::StripLeadingAsciiWhitespace(line).starts_with('['))
    return BadInput("this starts a JSON array; write one object on each line, as `jq -c '.[]'` does");
  SLUICE_ASSIGN_OR_RETURN(const Json record, ParseJsonObject(line));
  const auto at = [&](const char* key) { return record.value(key, Json()).type(); };
  using enum Json::value_t;
  if (at("input_ids") != null) return FromIds(record);
  const bool chat = at("messages") != null || (at("prompt") == array && at("completion") == array);
  const bool pair = at("prompt") == string && at("completion") == string;
  if (!chat && !pair && at("text") != string) {
    std::vector<std::string> keys;
    for (const auto& [key, value] : record.items()) keys.push_back(absl::StrCat(key, " (", value.type_name(), ")"));
    return BadInput("a line needs text, prompt and completion, messages, or input_ids, but this has ",
                    keys.empty() ? "nothing" : absl::StrJoin(keys, ", ").substr(0, 200));
  }
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* own, chat_tokenizer());
  if (chat) return FromChat(*own, OrderedJson::parse(line));
  return pair ? FromText(*own, record["prompt"], record["completion"]) : FromText(*own, "", record["text"]);
}

}  // namespace sluice
