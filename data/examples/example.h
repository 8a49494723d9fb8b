// Turns one record of a data file into tokens and labels.

#ifndef SLUICE_DATA_EXAMPLES_EXAMPLE_H_
#define SLUICE_DATA_EXAMPLES_EXAMPLE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/examples/fields.h"
#include "sluice/data/examples/messages.h"
#include "sluice/data/formats/record.h"
#include "sluice/text/chat/chat_tokenizer.h"

namespace sluice {

// The label of a token that does not count towards the loss.
inline constexpr int32_t kIgnoredLabel = -100;

struct Example {
  std::vector<int32_t> ids;
  // The labels, unshifted as in `transformers`: the target at each position, or kIgnoredLabel. The first is never used.
  std::vector<int32_t> labels;
  // Warnings about the record.
  std::vector<std::string> notes;
  // For a chat, the tokens with which the assistant stops.
  std::set<int32_t> stops;
  bool is_chat = false;
  // Whether the record has something that Sluice 0.1 read in another way.
  bool changed_since_0_1 = false;
};

// The keys of `data` that say how records are read.
struct ExampleOptions {
  enum class TrainOn : uint8_t { kAssistant, kLast, kAll };

  std::map<std::string, std::string> columns;
  std::vector<std::string> ignored;
  TrainOn train_on = TrainOn::kAssistant;
  bool strict = true;
  // Whether each record is a preference pair.
  bool pairs = false;
};

// Returns a text and an EOS token, of which everything after the first `prompt_size` bytes is trained on.
absl::StatusOr<Example> ExampleFromText(const ChatTokenizer& tokenizer, std::string_view text, size_t prompt_size);
// Reports the fields that are left once an example has taken its own.
void NoteUnused(Fields& fields, Findings& findings);

// A reader is not thread-safe.
class ExampleReader {
 public:
  using TokenizerSource = std::function<absl::StatusOr<const ChatTokenizer*>()>;

  // `tokenizer` is called only for a record that has text to tokenise.
  ExampleReader(const ExampleOptions& options, TokenizerSource tokenizer);

  // Returns the record's example, or a pair's chosen and rejected ones. A record that is malformed, or with `strict`
  // has a fault, is bad input.
  absl::StatusOr<std::vector<Example>> Read(Record record);
  const Columns& columns() const { return columns_; }

 private:
  absl::StatusOr<Example> FromFields(Fields& fields, bool padded, Findings& findings) const;
  absl::StatusOr<Example> FromChat(Fields& fields, ChatShape shape, bool padded, Findings& findings) const;
  // These two are in pair.cc.
  absl::StatusOr<std::vector<Example>> FromPair(Fields& fields, bool padded, Findings& findings) const;
  absl::StatusOr<std::vector<Example>> FromChatPair(Fields& fields, bool padded, Findings& findings) const;

  ExampleOptions options_;
  TokenizerSource tokenizer_;
  Columns columns_;
  MessageKeys keys_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_EXAMPLES_EXAMPLE_H_
