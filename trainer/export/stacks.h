// Joins experts' matrices into the stacked tensors that some families' folders must have.

#ifndef SLUICE_TRAINER_EXPORT_STACKS_H_
#define SLUICE_TRAINER_EXPORT_STACKS_H_

#include "sluice/engine/export.h"

namespace sluice {

// Goes by the config.json among the export's files, and does nothing without one.
void JoinStacks(Export& arranged);

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXPORT_STACKS_H_
