// Steps the parameters that one rank holds.
#ifndef SLUICE_OPTIMIZER_OPTIMIZER_H_
#define SLUICE_OPTIMIZER_OPTIMIZER_H_

#include <cstdint>
#include <vector>

#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/buckets.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/optimizer/totals.h"
#include "sluice/optimizer/update_rule.h"

namespace sluice {

class Optimizer {
 public:
  // Allocates the state for the `stepped` ranges of `buckets`, which must outlive it.
  Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options);

  // Divides the gradients by the total weight, clips them, steps and zeroes them. A parameter that the batch did not
  // reach has a gradient of zero, so it still decays and keeps its momentum.
  StepResult Step(const StepTotals& totals);

  // Skipped ones included.
  int64_t steps() const { return steps_; }

 private:
  const OptimizerOptions options_;
  const std::vector<Bucket>& buckets_;
  std::vector<UpdateRule> rules_;
  int64_t steps_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIMIZER_H_
