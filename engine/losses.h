// The values of the loss and the metrics that a pipeline reports.

#ifndef SLUICE_ENGINE_LOSSES_H_
#define SLUICE_ENGINE_LOSSES_H_

#include <map>
#include <string>
#include <vector>

namespace sluice {

struct WeightedSum {
  double mean() const { return sum / weight; }

  double sum = 0;
  double weight = 0;
};

// The main loss and the named metrics, which include the auxiliary losses.
struct Scores {
  WeightedSum loss;
  std::map<std::string, WeightedSum> metrics;
};

// The scores of one call's batch, over all data-parallel replicas.
struct Losses {
  Scores total;
  // In sample order: the first replica's, then the second's.
  std::vector<Scores> microbatches;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_LOSSES_H_
