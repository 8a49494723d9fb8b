#include "sluice/data/examples/example.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/text/chat/spellings.h"

namespace sluice {
namespace {

using enum Field;
using Mark = Tokenizer::Mark;
using TrainOn = ExampleOptions::TrainOn;

void SetTrained(Example& example, size_t begin, size_t end, bool trained) {
  example.labels.resize(example.ids.size(), kIgnoredLabel);
  for (size_t i = begin; i < end; ++i) example.labels[i] = trained ? example.ids[i] : kIgnoredLabel;
}

absl::StatusOr<std::vector<int32_t>> TakeNumbers(Fields& fields, Field field) {
  SLUICE_ASSIGN_OR_RETURN(const OrderedJson list, fields.TakeStructure(field));
  std::optional<std::vector<int32_t>> numbers = IntegersOf(list);
  const bool is_mask = field != kInputIds && field != kLabels;
  const auto fits = [&](int32_t number) {
    return number >= 0 ? !is_mask || number <= 1 : field == kLabels && number == kIgnoredLabel;
  };
  if (numbers && std::ranges::all_of(*numbers, fits)) return *std::move(numbers);
  return BadInput(fields.NameOf(field), " must be a list of ", is_mask ? "zeros and ones" : "whole numbers from 0",
                  field == kLabels ? ", or -100" : "");
}

absl::StatusOr<Example> FromIds(Fields& fields) {
  Example example;
  SLUICE_ASSIGN_OR_RETURN(example.ids, TakeNumbers(fields, kInputIds));
  example.labels = example.ids;
  size_t unpadded = example.ids.size();
  for (const Field field : {kLabels, kCompletionMask, kAssistantMasks, kLossMask, kAttentionMask}) {
    if (fields[field].is_null() || IsEmptyString(fields[field])) continue;
    SLUICE_ASSIGN_OR_RETURN(std::vector<int32_t> numbers, TakeNumbers(fields, field));
    if (numbers.size() != example.ids.size())
      return BadInput("it has ", example.ids.size(), " input_ids, but ", numbers.size(), " ",
                      field == kLabels ? "" : "in ", fields.NameOf(field));
    if (field == kLabels) {
      example.labels = std::move(numbers);
    } else if (field == kAttentionMask) {
      if (!std::ranges::is_sorted(numbers, std::greater()))
        return BadInput("attention_mask may only mark padding at the end; leave the padding out");
      unpadded = std::ranges::count(numbers, 1);
    } else {
      example.changed_since_0_1 = true;
      for (size_t i = 0; i < numbers.size(); ++i)
        example.labels[i] = numbers[i] == 1 ? example.labels[i] : kIgnoredLabel;
    }
  }
  example.ids.resize(unpadded);
  example.labels.resize(unpadded);
  return example;
}

// Reads axolotl's template-free format, in which each segment has a text and says whether it is trained on.
absl::StatusOr<Example> FromSegments(const ChatTokenizer& tokenizer, const OrderedJson& segments) {
  std::string text;
  std::vector<Mark> marks;
  for (const OrderedJson& segment : segments) {
    if (!At(segment, "text").is_string() || !At(segment, "label").is_boolean())
      return BadInput("each of the segments needs a text, and a label that is true or false");
    const size_t begin = text.size();
    text += segment["text"].get_ref<const std::string&>();
    if (segment["label"] == true)
      marks.insert(marks.end(), {{begin, Mark::Rule::kEndedBefore}, {text.size(), Mark::Rule::kStartedBefore}});
  }
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer.tokenizer().Encode(text, marks, /*continues=*/false));
  Example example{std::move(encoding.ids)};
  SetTrained(example, 0, 0, true);
  for (size_t i = 0; i < marks.size(); i += 2) SetTrained(example, encoding.marks[i], encoding.marks[i + 1], true);
  return example;
}

enum class Shape : uint8_t { kIds, kMessages, kPair, kText, kAlpaca, kSegments };

// Of the shapes that the fields allow, returns the first that data.columns points to, or else the first that is not
// blank.
std::optional<Shape> ShapeOf(Fields& fields) {
  const auto is_side = [&](Field field) { return fields[field].is_string() || fields[field].is_array(); };
  const Field answer = is_side(kCompletion) ? kCompletion : kOutput;
  const struct {
    Shape shape;
    bool fits;
    std::vector<Field> own;
  } candidates[] = {
      {Shape::kIds, !fields[kInputIds].is_null() && !IsEmptyString(fields[kInputIds]), {kInputIds}},
      {Shape::kMessages, !fields[kMessages].is_null() && !IsEmptyString(fields[kMessages]), {kMessages}},
      {Shape::kPair, is_side(kPrompt) && is_side(kCompletion), {kPrompt, kCompletion}},
      {Shape::kText, fields[kText].is_string(), {kText}},
      {Shape::kAlpaca,
       (fields[kInstruction].is_string() || (fields[kInput].is_string() && !is_side(kPrompt))) &&
           fields[kOutput].is_string(),
       {kInstruction, kInput, kOutput}},
      {Shape::kPair, is_side(kPrompt) && is_side(answer), {kPrompt, answer}},
      {Shape::kSegments, fields[kSegments].is_array(), {kSegments}},
  };
  std::optional<Shape> best;
  for (int best_rank = -1; const auto& [shape, fits, own] : candidates) {
    int rank = 0;
    for (const Field field : own) rank = std::max(rank, fields.IsMapped(field) ? 2 : fields.Has(field) ? 1 : 0);
    if (!fits || rank <= best_rank) continue;
    best = shape;
    best_rank = rank;
  }
  return best;
}

}  // namespace

absl::StatusOr<Example> ExampleFromText(const ChatTokenizer& tokenizer, std::string_view text, size_t prompt_size) {
  if (text.empty()) return Example();
  const Mark mark{prompt_size, Mark::Rule::kCommonPrefix};
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, tokenizer.EncodeText(text, {&mark, 1}));
  Example example{std::move(encoding.ids)};
  const std::optional<int32_t> end = tokenizer.eos_token_id();
  const bool lacks_end = end && (example.ids.empty() || example.ids.back() != *end);
  // Text that was rendered with a chat template often has a line break after its EOS token.
  if (lacks_end && !tokenizer.EndsWithEos(text)) example.ids.push_back(*end);
  example.changed_since_0_1 = tokenizer.StartsWithBos(text) || (lacks_end && tokenizer.EndsWithEos(text));
  SetTrained(example, encoding.marks[0], example.ids.size(), true);
  return example;
}

void NoteUnused(Fields& fields, Findings& findings) {
  for (size_t i = 0; i < kFieldCount; ++i) {
    const auto field = static_cast<Field>(i);
    if (!fields.Has(field)) continue;
    if (field <= kLossMask) {
      findings.faults.push_back(CannotUse(fields.NameOf(field), "it goes with input_ids"));
    } else if (field >= kSystem || field == kHistory) {
      findings.faults.push_back(CannotUse(fields.NameOf(field), field == kHistory
                                                                    ? "it goes with an instruction"
                                                                    : "it goes with messages or an instruction"));
    } else {
      findings.notes.push_back(absl::StrCat(
          "the field \"", fields.NameOf(field),
          "\" is not used, since other fields make up the example; choose with data.columns or data.ignore"));
    }
  }
}

ExampleReader::ExampleReader(const ExampleOptions& options, TokenizerSource tokenizer)
    : options_(options), tokenizer_(std::move(tokenizer)), columns_(options.columns, options.ignored, options.pairs) {
  keys_ = {Folded(options_.columns["role"]), Folded(options_.columns["content"])};
  for (const std::string& name : options.ignored) keys_.ignored.push_back(Folded(name));
}

absl::StatusOr<std::vector<Example>> ExampleReader::Read(Record record) {
  if (!record.json.empty()) {
    SLUICE_ASSIGN_OR_RETURN(record.value, ParseOrderedJson(std::exchange(record.json, {}), /*packs_integers=*/true));
  }
  if (!record.value.is_object()) return BadInput("expected a JSON object");
  Findings findings;
  Fields fields = columns_.Read(std::move(record.value), findings);
  const auto read = [&]() -> absl::StatusOr<std::vector<Example>> {
    if (options_.pairs) return FromPair(fields, record.padded, findings);
    std::vector<Example> one(1);
    SLUICE_ASSIGN_OR_RETURN(one[0], FromFields(fields, record.padded, findings));
    return one;
  };
  absl::StatusOr<std::vector<Example>> examples = read();
  std::vector<std::string>& faults = findings.faults;
  faults.erase(std::ranges::unique(faults).begin(), faults.end());
  faults.resize(std::min<size_t>(faults.size(), 4));
  if (options_.strict && !faults.empty()) {
    return BadInput(examples.ok() ? "" : absl::StrCat(examples.status().message(), "; "), absl::StrJoin(faults, "; "),
                    faults.back().starts_with("the chat template")
                        ? "; set data.chat_template to one that does not, or data.strict to false"
                        : "");
  }
  SLUICE_RETURN_IF_ERROR(examples.status());
  std::vector<std::string>& notes = examples->front().notes = std::move(findings.notes);
  notes.insert(notes.end(), faults.begin(), faults.end());
  return examples;
}

absl::StatusOr<Example> ExampleReader::FromFields(Fields& fields, bool padded, Findings& findings) const {
  const std::optional<Shape> shape = ShapeOf(fields);
  if (!shape) {
    return BadInput(
        "an example needs text, prompt and completion, messages, instruction and output, or input_ids, but this has ",
        fields.description().empty() ? "nothing" : fields.description(), "; map other names with data.columns");
  }
  absl::StatusOr<Example> example;
  if (shape == Shape::kPair && !fields[kCompletion].is_string() && !fields[kCompletion].is_array())
    fields[kCompletion] = fields.Take(kOutput);
  if (shape == Shape::kIds) {
    example = FromIds(fields);
  } else if (shape == Shape::kMessages || shape == Shape::kAlpaca) {
    example = FromChat(fields, shape == Shape::kAlpaca ? ChatShape::kAlpaca : ChatShape::kMessages, padded, findings);
  } else if (shape == Shape::kPair && (fields[kPrompt].is_array() || fields[kCompletion].is_array())) {
    example = FromChat(fields, ChatShape::kPromptAndCompletion, padded, findings);
  } else {
    SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* tokenizer, tokenizer_());
    if (shape == Shape::kSegments) {
      example = FromSegments(*tokenizer, fields.Take(kSegments));
    } else {
      std::string text = std::move(fields.Take(shape == Shape::kText ? kText : kPrompt).get_ref<std::string&>());
      const size_t prompt_size = shape == Shape::kText || options_.train_on == TrainOn::kAll ? 0 : text.size();
      if (shape == Shape::kPair) text += fields.Take(kCompletion).get_ref<const std::string&>();
      example = ExampleFromText(*tokenizer, text, prompt_size);
    }
  }
  // Beside input_ids, any text is what they were made from.
  if (example.ok() && shape != Shape::kIds) NoteUnused(fields, findings);
  return example;
}

absl::StatusOr<Example> ExampleReader::FromChat(Fields& fields, ChatShape shape, bool padded,
                                                Findings& findings) const {
  SLUICE_ASSIGN_OR_RETURN(Conversation conversation, ReadConversation(fields, shape, keys_, padded, findings));
  size_t last = 0;
  for (size_t number = 1; const OrderedJson& message : conversation.chat.messages) {
    if (message["role"] == "assistant") last = number;
    // Many data sets repeat a message in a column of its own.
    for (const Field field : {kPrompt, kCompletion, kInstruction, kInput, kOutput}) {
      if (fields.Has(field) && fields[field] == message["content"]) fields.Take(field);
    }
    ++number;
  }
  const bool all = options_.train_on == TrainOn::kAll;
  if (conversation.masked.empty()) return BadInput("it has no messages");
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* tokenizer, tokenizer_());
  const size_t notes = findings.notes.size();
  SLUICE_ASSIGN_OR_RETURN(ChatTokenizer::EncodedChat encoded,
                          tokenizer->EncodeChat(std::move(conversation.chat), findings));
  if (!all && last <= conversation.prompt_size) return BadInput("it has no assistant message to train on");
  Example example{.ids = std::move(encoded.ids),
                  .stops = std::move(encoded.stops),
                  .is_chat = true,
                  .changed_since_0_1 = !conversation.is_plain || findings.notes.size() > notes};
  SetTrained(example, 0, example.ids.size(), all);
  for (const Turn& turn : encoded.turns) {
    const size_t message = turn.message;
    const bool chosen =
        all || (options_.train_on == TrainOn::kLast ? message + 1 >= last : message >= conversation.prompt_size);
    if (chosen) SetTrained(example, turn.begin, turn.end, !conversation.masked[message]);
  }
  return example;
}

}  // namespace sluice
