// Loads the initial weights of a built-in model.

#ifndef SLUICE_TRAINER_WEIGHT_LOADER_H_
#define SLUICE_TRAINER_WEIGHT_LOADER_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "sluice/models/hf/adapter.h"
#include "sluice/models/hf/folder.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// Takes the model's weights from `base`, a tensor at a time, and quantizes those that are declared in NF4. An adapter's
// weights come from `start`, or else are drawn from `seed`.
ParameterLoader WeightLoader(std::shared_ptr<const HfFolder> base, const std::optional<Adapter>& start, uint64_t seed);

}  // namespace sluice

#endif  // SLUICE_TRAINER_WEIGHT_LOADER_H_
