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

struct Scores {
  WeightedSum loss;
  std::map<std::string, WeightedSum> metrics;
};

// Of one call's batch, over all replicas.
struct Losses {
  Scores total;
  // In sample order: the first replica's, then the second's.
  std::vector<Scores> microbatches;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_LOSSES_H_
