// Finds ranks that are persistently slow, as with a throttled GPU, for `sluice status`.

#ifndef SLUICE_TRAINER_REPORT_SLOW_RANKS_H_
#define SLUICE_TRAINER_REPORT_SLOW_RANKS_H_

#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "sluice/comm/sharding/mesh.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

// A rank's load is its busy time in a step over the median of the other ranks'. Stages differ by design, so a rank is
// compared with the others of its stage if it has any, and otherwise with its own load in the first steps.
class SlowRanks final : public Reporter {
 public:
  // A rank is slow once its load has been kFactor times the usual one for kSteps steps in a row.
  static constexpr double kFactor = 1.25;
  static constexpr int kSteps = 10;

  // `publish` gets the factor of each slow rank after every step.
  SlowRanks(const Mesh& mesh, std::function<void(const std::map<int, double>&)> publish)
      : mesh_(mesh), publish_(std::move(publish)), loads_(mesh.world_size()) {}

  absl::Status Report(const StepMetrics& metrics) override;

 private:
  const Mesh mesh_;
  const std::function<void(const std::map<int, double>&)> publish_;
  // By rank: the last kSteps loads, and the usual one.
  std::vector<std::deque<double>> loads_;
  std::vector<double> usual_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_SLOW_RANKS_H_
