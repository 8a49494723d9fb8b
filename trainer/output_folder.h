// A job's output folder, which rank 0 alone writes.
#ifndef SLUICE_TRAINER_OUTPUT_FOLDER_H_
#define SLUICE_TRAINER_OUTPUT_FOLDER_H_

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"

namespace sluice {

// Returns the config's `output`, or the default: runs/<config name> in the working directory.
std::filesystem::path OutputFolderOf(const LoadedConfig& config);

// Creates the output folder, and returns bad input if it is not writable. It takes no lock: the job's Session keeps
// other jobs out of the folder.
absl::Status PrepareOutput(const std::filesystem::path& folder);

// Moves the results of an earlier run to the first free earlier/N, and returns that folder, or nullopt if there was
// nothing to move. If the run is `resumed`, only the exported model is moved.
absl::StatusOr<std::optional<std::filesystem::path>> SetEarlierRunAside(const std::filesystem::path& folder,
                                                                        bool resumed);

}  // namespace sluice

#endif  // SLUICE_TRAINER_OUTPUT_FOLDER_H_
