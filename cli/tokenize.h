// `sluice tokenize`: prepares a job's data, and shows what is trained on.

#ifndef SLUICE_CLI_TOKENIZE_H_
#define SLUICE_CLI_TOKENIZE_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "sluice/config/config.h"

namespace sluice {

// `shown` is a sample's number, from 1, in the order of the files.
absl::Status Tokenize(LoadedConfig config, std::optional<int64_t> shown, bool as_ids);

}  // namespace sluice

#endif  // SLUICE_CLI_TOKENIZE_H_
