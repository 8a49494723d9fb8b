// A job's output folder, which rank 0 alone writes.
#ifndef SLUICE_TRAINER_OUTPUT_FOLDER_H_
#define SLUICE_TRAINER_OUTPUT_FOLDER_H_

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"

namespace sluice {

// The config's, or the default.
std::filesystem::path OutputFolderOf(const LoadedConfig& config);

// Creates the folder. One that cannot be written is bad input. The job's session keeps other jobs out of it.
absl::Status PrepareOutput(const std::filesystem::path& folder);

// Moves the results of an earlier run, if there are any, to the first free earlier/N, and returns that. For a run
// that is `resumed`, those are only its model.
absl::StatusOr<std::optional<std::filesystem::path>> SetEarlierRunAside(const std::filesystem::path& folder,
                                                                        bool resumed);

}  // namespace sluice

#endif  // SLUICE_TRAINER_OUTPUT_FOLDER_H_
