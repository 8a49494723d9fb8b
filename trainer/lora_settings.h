// Turns a config's lora section into the settings of an adapter.

#ifndef SLUICE_TRAINER_LORA_SETTINGS_H_
#define SLUICE_TRAINER_LORA_SETTINGS_H_

#include <optional>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/models/hf/adapter.h"
#include "sluice/models/hf/folder.h"
#include "sluice/models/lora.h"

namespace sluice {

// Returns the job's LoRA settings, or nullopt if it has no adapter, and fills in the config's lora section. `start` is
// the adapter at lora.path, if that is set.
absl::StatusOr<std::optional<Lora>> ResolveLora(LoadedConfig& config, const HfFolder& folder,
                                                const std::optional<Adapter>& start);

}  // namespace sluice

#endif  // SLUICE_TRAINER_LORA_SETTINGS_H_
