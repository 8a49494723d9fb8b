// Plans a job without running it: for this host's devices, or for cards that need not be here.

#ifndef SLUICE_TRAINER_PLANNING_FORECAST_H_
#define SLUICE_TRAINER_PLANNING_FORECAST_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/planning/cards.h"

namespace sluice {

// What one pipeline rank's devices hold at their peak, in bytes.
struct MemoryUse {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  // Temporary tensors, messages under way and the libraries' own memory.
  double workspace = 0;
};

struct Forecast {
  const Plan& plan() const { return plans.front(); }
  double TokensPerSecond() const;
  std::vector<MemoryUse> MemoryByUse() const;
  // The host memory that all ranks need together, and what saving in the background takes on top of that.
  double HostBytes() const;
  double SnapshotBytes() const;
  // The estimated fraction by which a soft cap on attention lengthens the layers' time, or 0 without one.
  double SoftCapCost() const;

  JobSpec job;
  // A card for each rank.
  std::vector<Card> cards;
  ModelProfile profile;
  // The planner's choice first. If none fits, the first comes closest.
  std::vector<Plan> plans;
};

// Plans for `cards`, or if there are none for this host. With cards, it also chooses the data, tensor and expert
// degrees that the config leaves open. Without, it times the layers in this process where that is quick.
absl::StatusOr<Forecast> ForecastJob(const LoadedConfig& config, std::span<const Card> cards);

// Returns the smallest changes, each enough by itself, with which a built-in model's job would fit.
std::vector<std::string> ChangesThatFit(const LoadedConfig& config, std::span<const Card> cards,
                                        const Forecast& forecast);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PLANNING_FORECAST_H_
