#ifndef SLUICE_OPTIMIZER_STEP_RESULT_H_
#define SLUICE_OPTIMIZER_STEP_RESULT_H_

#include <cstdint>
#include <map>
#include <string>

namespace sluice {

// The same on every rank.
struct StepResult {
  // From 1.
  int64_t step = 0;
  // The total of the loss sums, over the total weight unless the loss was summed.
  double loss = 0;
  // Of that loss, before clipping.
  double grad_norm = 0;
  // Not a number for a torch::optim optimizer that was left at its own rate.
  double lr = 0;
  // The weights were left alone, because the gradient was not finite or the total weight was zero.
  bool skipped = false;
  // The mean of each of the model's.
  std::map<std::string, double> metrics;
  // What its gradients were computed under, in fp16. The figures above are free of it.
  double loss_scale = 1;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_STEP_RESULT_H_
