// The part of ExampleReader that reads preference pairs. The tokens and the prompt's end are those of TRL's DPOTrainer.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/data/examples/example.h"

namespace sluice {
namespace {

using enum Field;
using Pair = std::vector<Example>;

constexpr std::array kSides = {kChosen, kRejected};

template <typename Items>
size_t CommonPrefix(const Items& a, const Items& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// Trains both sides on all their tokens after the first `prompt_size`.
absl::StatusOr<Pair> AfterPrompt(Pair pair, size_t prompt_size, Findings& findings) {
  if (pair[0].ids == pair[1].ids)
    findings.notes.emplace_back("the chosen and rejected answers are the same, so the pair teaches nothing");
  for (Example& side : pair) {
    // A sequence's first token is never a target.
    if (side.ids.size() <= std::max<size_t>(prompt_size, 1))
      return BadInput("the ", &side == pair.data() ? "chosen" : "rejected", " answer has no tokens to train on");
    side.labels = side.ids;
    std::fill_n(side.labels.begin(), prompt_size, kIgnoredLabel);
  }
  return pair;
}

absl::StatusOr<Pair> FromIds(Fields& fields, Findings& findings) {
  std::vector<std::vector<int32_t>> lists;
  for (const Field field : {kPromptIds, kChosenIds, kRejectedIds}) {
    SLUICE_ASSIGN_OR_RETURN(const OrderedJson list, fields.TakeStructure(field));
    std::optional<std::vector<int32_t>> ids = list.is_null() ? std::vector<int32_t>() : IntegersOf(list);
    if (!ids || std::ranges::any_of(*ids, [](int32_t id) { return id < 0; }))
      return BadInput(fields.NameOf(field), " must be a list of whole numbers from 0");
    lists.push_back(*std::move(ids));
  }
  Pair pair(2, Example{lists[0]});
  for (const int side : {0, 1})
    pair[side].ids.insert(pair[side].ids.end(), lists[side + 1].begin(), lists[side + 1].end());
  return AfterPrompt(std::move(pair), lists[0].size(), findings);
}

absl::StatusOr<Pair> FromTexts(const ChatTokenizer& tokenizer, Fields& fields, Findings& findings) {
  const bool implicit = !fields.Has(kPrompt);
  const std::string prompt = implicit ? "" : fields.Take(kPrompt).get<std::string>();
  std::array<std::string, 2> texts;
  for (const int side : {0, 1}) texts[side] = prompt + fields.Take(kSides[side]).get<std::string>();
  size_t bytes = prompt.size();
  if (implicit) {
    bytes = CommonPrefix(texts[0], texts[1]);
    const auto inside_character = [&] { return (static_cast<unsigned char>(texts[0][bytes]) & 0xC0) == 0x80; };
    while (inside_character()) --bytes;
    // A space before the first difference belongs to the next word.
    if (bytes > 0 && texts[0][bytes - 1] == ' ') --bytes;
    if (bytes == 0)
      findings.notes.emplace_back("there is no prompt, and the chosen and rejected texts begin differently");
  }
  Pair pair;
  size_t prompt_size = SIZE_MAX;
  for (const std::string& text : texts) {
    Example& side = pair.emplace_back();
    SLUICE_ASSIGN_OR_RETURN(side, ExampleFromText(tokenizer, text, bytes));
    prompt_size = std::min<size_t>(prompt_size, std::ranges::count(side.labels, kIgnoredLabel));
  }
  return AfterPrompt(std::move(pair), prompt_size, findings);
}

// Turns a lone message, or a table's cell with messages in JSON, into a list of messages.
void Unfold(OrderedJson& value) {
  if (value.is_string() && value.get_ref<const std::string&>().starts_with("[{")) {
    const OrderedJson parsed = ParseOrderedJson(value.get_ref<const std::string&>()).value_or(OrderedJson());
    if (parsed.is_array() && (parsed[0].contains("role") || parsed[0].contains("from"))) value = parsed;
  }
  if (value.is_object() && !std::ranges::all_of(value, &OrderedJson::is_array)) value = OrderedJson::array({value});
}

// Reads one side of a pair, with its prompt, as a whole conversation.
absl::StatusOr<Conversation> ReadSide(Fields& fields, Field side, const MessageKeys& keys, bool padded,
                                      Findings& findings) {
  OrderedJson answer = fields.Take(side);
  fields.Take(side == kChosen ? kRejected : kChosen);
  if (!answer.is_string()) {
    Fields alone = fields;
    alone[kMessages] = answer;
    Findings own;
    SLUICE_ASSIGN_OR_RETURN(Conversation whole, ReadConversation(alone, ChatShape::kMessages, keys, padded, own));
    const OrderedJson& messages = whole.chat.messages;
    const auto first =
        std::ranges::find_if(messages, [](const OrderedJson& message) { return message["role"] != "system"; });
    // An answer that begins with the user's turn holds its prompt, which any other column only repeats.
    if (first != messages.end() && (*first)["role"] == "user") {
      alone.Take(kPrompt);
      fields = std::move(alone);
      findings.faults.insert(findings.faults.end(), own.faults.begin(), own.faults.end());
      findings.notes.insert(findings.notes.end(), own.notes.begin(), own.notes.end());
      return whole;
    }
  }
  if (!fields.Has(kPrompt) && fields.Has(kMessages)) {
    SLUICE_ASSIGN_OR_RETURN(fields[kPrompt], fields.TakeStructure(kMessages));
  }
  const bool alpaca = !fields.Has(kPrompt) && fields.Has(kInstruction) && answer.is_string();
  if (!alpaca && !fields.Has(kPrompt))
    return BadInput("a pair needs a prompt, or answers that begin with the user's message");
  fields[alpaca ? kOutput : kCompletion] = std::move(answer);
  SLUICE_ASSIGN_OR_RETURN(
      Conversation whole,
      ReadConversation(fields, alpaca ? ChatShape::kAlpaca : ChatShape::kPromptAndCompletion, keys, padded, findings));
  if (alpaca) whole.prompt_size = whole.masked.size() - 1;
  return whole;
}

}  // namespace

absl::StatusOr<Pair> ExampleReader::FromPair(Fields& fields, bool padded, Findings& findings) const {
  // Beside the ids, any text is what they were made from.
  if (fields.Has(kChosenIds) || fields.Has(kRejectedIds)) return FromIds(fields, findings);
  for (const Field field : {kPrompt, kChosen, kRejected}) Unfold(fields[field]);
  const auto is_side = [&](Field field) { return fields[field].is_string() || fields[field].is_structured(); };
  if (!is_side(kChosen) || !is_side(kRejected) || (fields.Has(kPrompt) && !is_side(kPrompt))) {
    return BadInput(
        "a pair needs chosen and rejected, as text or messages, or chosen_ids and rejected_ids, but this has ",
        fields.description().empty() ? "nothing" : fields.description(), "; map other names with data.columns");
  }
  const bool plain =
      fields[kChosen].is_string() && fields[kRejected].is_string() && !fields.Has(kSystem) &&
      (fields.Has(kPrompt) ? fields[kPrompt].is_string() : !fields.Has(kMessages) && !fields.Has(kInstruction));
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* tokenizer, tokenizer_());
  absl::StatusOr<Pair> pair = plain ? FromTexts(*tokenizer, fields, findings) : FromChatPair(fields, padded, findings);
  if (pair.ok()) NoteUnused(fields, findings);
  return pair;
}

absl::StatusOr<Pair> ExampleReader::FromChatPair(Fields& fields, bool padded, Findings& findings) const {
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* tokenizer, tokenizer_());
  Fields copy = fields;
  SLUICE_ASSIGN_OR_RETURN(const Conversation chosen, ReadSide(copy, kChosen, keys_, padded, findings));
  SLUICE_ASSIGN_OR_RETURN(const Conversation rejected, ReadSide(fields, kRejected, keys_, padded, findings));
  const size_t shared = CommonPrefix(chosen.chat.messages, rejected.chat.messages);
  const size_t prompt_size = std::min({chosen.prompt_size > 0 ? chosen.prompt_size : shared, shared,
                                       chosen.masked.size() - 1, rejected.masked.size() - 1});
  if (prompt_size == 0)
    return BadInput("the chosen and rejected conversations must begin with the same prompt, and go on after it");
  Chat prompt = chosen.chat;
  prompt.messages.erase(prompt.messages.begin() + static_cast<int64_t>(prompt_size), prompt.messages.end());
  SLUICE_ASSIGN_OR_RETURN(const std::vector<int32_t> opening,
                          tokenizer->EncodePrompt(std::move(prompt), /*add_generation_prompt=*/true));
  Pair pair;
  size_t tokens = opening.size();
  for (const Conversation* side : {&chosen, &rejected}) {
    if (std::count(side->masked.begin() + static_cast<int64_t>(prompt_size), side->masked.end(), true) > 0)
      findings.faults.emplace_back("cannot use a message's weight: all of an answer counts in a pair");
    SLUICE_ASSIGN_OR_RETURN(ChatTokenizer::EncodedChat encoded, tokenizer->EncodeChat(side->chat, findings));
    tokens = std::min(tokens, CommonPrefix(opening, encoded.ids));
    pair.push_back({.ids = std::move(encoded.ids), .stops = std::move(encoded.stops), .is_chat = true});
  }
  return AfterPrompt(std::move(pair), tokens, findings);
}

}  // namespace sluice
