// One line of a JSONL file, as tokens.

#ifndef SLUICE_DATA_EXAMPLE_H_
#define SLUICE_DATA_EXAMPLE_H_

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/text/chat_tokenizer.h"

namespace sluice {

// The label of a token that does not count towards the loss.
inline constexpr int32_t kIgnoredLabel = -100;

struct Example {
  // Parses and tokenises one line. A malformed line is bad input. `chat_tokenizer` is called only if the line has text
  // to tokenise.
  static absl::StatusOr<Example> Parse(std::string_view line,
                                       const std::function<absl::StatusOr<const ChatTokenizer*>()>& chat_tokenizer);

  std::vector<int32_t> ids;
  // The labels, unshifted as in `transformers`: the target at each position, or kIgnoredLabel. The first is never used.
  std::vector<int32_t> labels;
};

}  // namespace sluice

#endif  // SLUICE_DATA_EXAMPLE_H_
