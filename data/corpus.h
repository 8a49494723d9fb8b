// Tokenises text and examples on all cores, and hands the results back in order.

#ifndef SLUICE_DATA_CORPUS_H_
#define SLUICE_DATA_CORPUS_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/civil_time.h"
#include "sluice/data/examples/example.h"
#include "sluice/data/formats/formats.h"

namespace sluice {

struct Corpus {
  enum class Kind : uint8_t {
    kText,
    // Records, each of which is a separate example.
    kExamples,
    // Records, all packed into one stream of tokens.
    kPacked,
  };

  Kind kind = Kind::kText;
  std::vector<DataFile> files;
  // The arguments of ChatTokenizer::Open(): the tokenizer's folder, and a file that replaces its chat template.
  std::filesystem::path tokenizer;
  std::filesystem::path chat_template;
  ExampleOptions options;
  // The day that a chat template takes for today.
  absl::CivilDay date;
};

// An example, or for text the next tokens of the stream, without labels.
struct Tokenised {
  Example example;
  int32_t file = 0;
  RecordPlace place;
};

struct TokenisingReport {
  bool used_date = false;
  // Whether the tokenizer or the chat template gives any text other tokens or labels than in Sluice 0.1.
  bool changed_since_0_1 = false;
  // The columns that data.columns names, but no record has.
  std::vector<std::string> missing_columns;
};

// Calls `take` on this thread with each result, and shows progress on a terminal. Memory use does not depend on the
// size of the corpus. `scratch` is a path that may be written to.
absl::StatusOr<TokenisingReport> Tokenise(const Corpus& corpus, const std::filesystem::path& scratch,
                                          absl::FunctionRef<absl::Status(const Tokenised&)> take);

}  // namespace sluice

#endif  // SLUICE_DATA_CORPUS_H_
