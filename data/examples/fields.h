// Finds an example's fields among the columns of a record.

#ifndef SLUICE_DATA_EXAMPLES_FIELDS_H_
#define SLUICE_DATA_EXAMPLES_FIELDS_H_

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/text/chat/chat.h"

namespace sluice {

enum class Field : uint8_t {
  kInputIds,
  kLabels,
  kAttentionMask,
  kCompletionMask,
  kAssistantMasks,
  kLossMask,
  kMessages,
  kPrompt,
  kCompletion,
  kText,
  kInstruction,
  kInput,
  kOutput,
  kHistory,
  kSegments,
  // Only a preference pair has these five.
  kChosen,
  kRejected,
  kPromptIds,
  kChosenIds,
  kRejectedIds,
  kSystem,
  kTools,
  kFunctions,
  kDocuments,
  kTemplateArguments,
  kEnableThinking,
  kReasoningEffort,
};
inline constexpr size_t kFieldCount = static_cast<size_t>(Field::kReasoningEffort) + 1;

// The fields of one record. One that the record lacks is null.
class Fields {
 public:
  OrderedJson& operator[](Field field) { return values_[static_cast<size_t>(field)]; }
  // The record's own name for a field that it has, for messages.
  const std::string& NameOf(Field field) const { return names_[static_cast<size_t>(field)]; }
  // Whether the field holds anything: it is not null, "", [] or {}.
  bool Has(Field field) const;
  // Whether the field comes from a column that data.columns names.
  bool IsMapped(Field field) const { return mapped_[static_cast<size_t>(field)]; }
  // Returns the field, which then counts as used.
  OrderedJson Take(Field field);
  // Like Take(), but reads a string as JSON, which is how a table's cell holds a list or an object.
  absl::StatusOr<OrderedJson> TakeStructure(Field field);

  // The first columns and their types, for messages.
  const std::string& description() const { return description_; }

 private:
  friend class Columns;

  std::array<OrderedJson, kFieldCount> values_;
  std::array<std::string, kFieldCount> names_;
  std::array<bool, kFieldCount> mapped_ = {};
  std::string description_;
};

// Knows which column holds which field. Letter case and spaces around a name do not matter.
class Columns {
 public:
  // `renamed` is data.columns, from a field's usual name to a column's, and `ignored` is data.ignore. `pairs` says
  // that the records are preference pairs.
  Columns(const std::map<std::string, std::string>& renamed, const std::vector<std::string>& ignored,
          bool pairs = false);

  // Takes a record apart. A column that would change what is trained, but that Sluice cannot use, is a fault.
  Fields Read(OrderedJson record, Findings& findings);
  int CountKnown(const std::vector<std::string>& names) const;

  // The columns of data.columns that Read() has met.
  const std::set<std::string>& met() const { return met_; }

 private:
  struct Meaning {
    Field field;
    // Of several columns for one field, that with the highest rank counts.
    int rank;
  };

  absl::flat_hash_map<std::string, Meaning> meanings_;
  std::set<std::string> ignored_;
  std::set<std::string> met_;
  bool pairs_;
};

// Returns the form of a column's or key's name by which it is compared.
std::string Folded(std::string_view name);
// Returns the fault for a column that cannot be used.
std::string CannotUse(std::string_view column, std::string_view reason);

}  // namespace sluice

#endif  // SLUICE_DATA_EXAMPLES_FIELDS_H_
