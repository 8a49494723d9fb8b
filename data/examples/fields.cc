#include "sluice/data/examples/fields.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

using enum Field;

constexpr std::array<std::string_view, kFieldCount> kNames = {
    "input_ids",       "labels",          "attention_mask", "completion_mask", "assistant_masks",
    "loss_mask",       "messages",        "prompt",         "completion",      "text",
    "instruction",     "input",           "output",         "history",         "segments",
    "chosen",          "rejected",        "prompt_ids",     "chosen_ids",      "rejected_ids",
    "system",          "tools",           "functions",      "documents",       "chat_template_kwargs",
    "enable_thinking", "reasoning_effort"};

constexpr std::pair<std::string_view, Field> kOtherNames[] = {{"conversations", kMessages},
                                                              {"conversation", kMessages},
                                                              {"response", kOutput},
                                                              {"context", kInput},
                                                              {"system_prompt", kSystem},
                                                              {"assistant_mask", kAssistantMasks},
                                                              {"assistant_tokens_mask", kAssistantMasks}};

constexpr int kMappedRank = 4;
constexpr char kAllGood[] = "every example is trained on as a good one";

bool IsEmpty(const OrderedJson& value) {
  return value.empty() || (value.is_string() && value.get_ref<const std::string&>().empty());
}

bool IsAnyOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// Returns why a column that is no field must not be read past, or nullptr if it may be.
const char* Objection(std::string_view name, const OrderedJson& value, bool pairs) {
  if (IsEmpty(value)) return nullptr;
  const auto all = [&](auto holds) {
    const std::optional<std::vector<int32_t>> numbers = IntegersOf(value);
    return numbers && std::ranges::all_of(*numbers, holds);
  };
  // Beside a pair, such a column says where an answer came from or how it was rated.
  if (name.starts_with("chosen_") || name.starts_with("rejected_")) {
    if (pairs && !name.ends_with("_mask") && !name.ends_with("_labels")) return nullptr;
    if (!pairs) return kAllGood;
  }
  if (IsAnyOf(name, {"chosen", "rejected"}))
    return "every example is trained on as a good one, unless train.objective is dpo";
  if (IsAnyOf(name, {"label", "completions", "kto_tag", "preferred_output", "non_preferred_output", "reward", "rewards",
                     "advantage", "advantages"}))
    return pairs ? "the chosen answer is always the better one" : kAllGood;
  if (name == "weight" || name == "weights" || name == "loss_scale" || name.ends_with("_weight") ||
      name.ends_with("_weights"))
    return value == 1 || value == "1" || all([](int32_t weight) { return weight == 1; })
               ? nullptr
               : "all trained tokens weigh the same";
  if (name == "mask" || name.ends_with("_mask") || name.ends_with("_masks") || name.starts_with("train_on") ||
      IsAnyOf(name, {"roles_to_train", "train_detail", "shift_labels", "target_ids", "prompt_ids", "completion_ids"}))
    return "what is trained on is set by data.train_on, a message's weight, or labels";
  if (IsAnyOf(name, {"position_ids", "positions", "token_type_ids", "seq_lengths", "seq_lens", "cu_seqlens",
                     "segment_ids"})) {
    int32_t next = 0;
    const bool plain = name.starts_with("position")  ? all([&](int32_t position) { return position == next++; })
                       : name.starts_with("seq_len") ? all([&](int32_t) { return next++ == 0; })
                                                     : all([](int32_t id) { return id == 0; });
    return plain ? nullptr : "an example is one sequence, with positions from 0";
  }
  if (IsAnyOf(name, {"image", "images", "pixel_values", "video", "videos", "audio", "audios"}))
    return "the model reads only text";
  if (name == "chat_template") return "the template is set by data.chat_template";
  if (IsAnyOf(name, {"add_generation_prompt", "continue_final_message"}) && value != false)
    return "a chat is rendered whole";
  return nullptr;
}

}  // namespace

std::string Folded(std::string_view name) { return absl::AsciiStrToLower(absl::StripAsciiWhitespace(name)); }

std::string CannotUse(std::string_view column, std::string_view reason) {
  column = column.substr(0, 60);
  return absl::StrCat("cannot use the field \"", column, "\": ", reason, "; to read past it, add it to data.ignore");
}

bool Fields::Has(Field field) const { return !IsEmpty(values_[static_cast<size_t>(field)]); }

OrderedJson Fields::Take(Field field) { return std::exchange((*this)[field], nullptr); }

absl::StatusOr<OrderedJson> Fields::TakeStructure(Field field) {
  OrderedJson value = Take(field);
  if (value.is_binary() && field > kLossMask) return OrderedJson(IntegersOf(value).value_or(std::vector<int32_t>()));
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (absl::StripAsciiWhitespace(text).empty()) return OrderedJson();
  absl::StatusOr<OrderedJson> parsed = ParseOrderedJson(text);
  SLUICE_RETURN_IF_ERROR(WithContext(parsed.status(), NameOf(field) + " is a string, which must then hold JSON"));
  return parsed;
}

Columns::Columns(const std::map<std::string, std::string>& renamed, const std::vector<std::string>& ignored, bool pairs)
    : pairs_(pairs) {
  for (size_t i = 0; i < kFieldCount; ++i) meanings_[kNames[i]] = {static_cast<Field>(i), 2};
  for (const auto& [name, field] : kOtherNames) meanings_[name] = {field, 0};
  for (const auto& [field, column] : renamed) {
    const auto* found = std::ranges::find(kNames, field);
    if (found != kNames.end()) meanings_[Folded(column)] = {static_cast<Field>(found - kNames.begin()), kMappedRank};
  }
  absl::erase_if(meanings_, [&](const auto& entry) {
    return !pairs && entry.second.field >= kChosen && entry.second.field <= kRejectedIds;
  });
  for (const std::string& name : ignored) ignored_.insert(Folded(name));
}

int Columns::CountKnown(const std::vector<std::string>& names) const {
  return static_cast<int>(
      std::ranges::count_if(names, [&](const std::string& name) { return meanings_.contains(Folded(name)); }));
}

Fields Columns::Read(OrderedJson record, Findings& findings) {
  Fields fields;
  std::array<int, kFieldCount> ranks = {};
  for (auto& [key, value] : record.get_ref<OrderedJson::object_t&>()) {
    if (fields.description_.size() < 200)
      absl::StrAppend(&fields.description_, fields.description_.empty() ? "" : ", ", key.substr(0, 60), " (",
                      value.is_binary() ? "array" : value.type_name(), ")");
    const std::string name = Folded(key);
    if (ignored_.contains(name)) continue;
    const auto found = meanings_.find(name);
    if (found == meanings_.end()) {
      if (const char* reason = Objection(name, value, pairs_); reason != nullptr && findings.faults.size() < 8)
        findings.faults.push_back(CannotUse(key, reason));
      continue;
    }
    const auto index = static_cast<size_t>(found->second.field);
    const bool mapped = found->second.rank == kMappedRank;
    if (mapped) met_.insert(name);
    if (value.is_null()) continue;
    const int rank = 1 + found->second.rank + (key == name ? 1 : 0);
    const bool wins = rank > ranks[index] || (IsEmpty(fields.values_[index]) && !fields.mapped_[index]);
    if (!IsEmpty(value) && !IsEmpty(fields.values_[index]) && value != fields.values_[index] && !mapped &&
        !fields.mapped_[index]) {
      findings.faults.push_back(CannotUse(wins ? fields.names_[index] : key,
                                          absl::StrCat("another column holds the example's ", kNames[index])));
    }
    if (!wins) continue;
    ranks[index] = rank;
    fields.values_[index] = std::move(value);
    fields.names_[index] = key;
    fields.mapped_[index] = mapped;
  }
  return fields;
}

}  // namespace sluice
