// Predicts the costs of a built-in model's layers on given cards, with no weights and without running anything.

#ifndef SLUICE_TRAINER_PLANNING_ESTIMATE_H_
#define SLUICE_TRAINER_PLANNING_ESTIMATE_H_

#include <span>

#include "sluice/engine/planner/profile.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/planning/cards.h"

namespace sluice {

// Returns a stand-in for this host's processor with `threads` threads, or for a GPU that is not in the table.
Card NominalCard(at::DeviceType type, int threads);

// Returns a profile in bytes and milliseconds. Memory is for the job's largest microbatch, and time for its mean one.
// `cards` has one card for each rank, and `base_bytes` is what a rank uses before it has any layer.
ModelProfile EstimateProfile(const JobSpec& job, std::span<const Card> cards, double base_bytes);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PLANNING_ESTIMATE_H_
