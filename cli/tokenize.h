// `sluice tokenize`: prepares a job's data, and shows what is trained on.

#ifndef SLUICE_CLI_TOKENIZE_H_
#define SLUICE_CLI_TOKENIZE_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "sluice/config/config.h"

namespace sluice {

// Tokenises the job's data into the cache. If `shown` is set, prints that sample, counted from 1 in the order of the
// files. With `as_ids`, prints input_ids and labels as JSONL instead, for that sample or for all.
absl::Status Tokenize(LoadedConfig config, std::optional<int64_t> shown, bool as_ids);

}  // namespace sluice

#endif  // SLUICE_CLI_TOKENIZE_H_
