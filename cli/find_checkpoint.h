// Finds the checkpoint that a command's argument means: a checkpoint, a folder of them, or a job's output or config.

#ifndef SLUICE_CLI_FIND_CHECKPOINT_H_
#define SLUICE_CLI_FIND_CHECKPOINT_H_

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"

namespace sluice {

// Returns the checkpoints' folders, newest first. It is bad input if there is none.
absl::StatusOr<std::vector<std::filesystem::path>> CheckpointsOf(const std::filesystem::path& source);
// Opens and verifies the newest of them that is not damaged, and warns of any newer ones.
absl::StatusOr<Checkpoint> NewestWholeCheckpoint(const std::filesystem::path& source);

}  // namespace sluice

#endif  // SLUICE_CLI_FIND_CHECKPOINT_H_
