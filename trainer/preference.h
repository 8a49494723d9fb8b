// The objective of direct preference optimisation (DPO), which holds no second model.

#ifndef SLUICE_TRAINER_PREFERENCE_H_
#define SLUICE_TRAINER_PREFERENCE_H_

#include <memory>

#include "sluice/trainer/objective.h"

namespace sluice {

// The reference model is the model as the job found it. Objective::Prepare() computes its log-probabilities for all
// pairs of `training` and `held_out`, apart from those that the checkpoint has. The model must have
// UsePreferenceLoss().
std::unique_ptr<Objective> PreferenceObjective(const DataSource& training, const DataSource& held_out);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PREFERENCE_H_
