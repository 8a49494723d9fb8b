// Finds the newest snapshot whose shares are all somewhere in the memory of a job's hosts, and opens it.
#ifndef SLUICE_CHECKPOINT_MEMORY_INVENTORY_H_
#define SLUICE_CHECKPOINT_MEMORY_INVENTORY_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/memory/share_reader.h"

namespace sluice {

struct Inventory {
  // Collective. `folder` is this host's. All shares but those of the chosen snapshot are removed.
  static absl::StatusOr<Inventory> Take(Session& session, const std::filesystem::path& folder, ShareReader& reader);

  // The newest whole snapshot, which reads through `reader`, and its ShareName::serial.
  std::optional<Checkpoint> snapshot;
  int64_t serial = 0;
  // The highest serial of any share.
  int64_t highest_serial = 0;
  // If there are shares but no snapshot is whole, says what the newest lacks.
  std::string loss;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_INVENTORY_H_
