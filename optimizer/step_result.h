// What Pipeline::Step() reports.

#ifndef SLUICE_OPTIMIZER_STEP_RESULT_H_
#define SLUICE_OPTIMIZER_STEP_RESULT_H_

#include <cstdint>
#include <map>
#include <string>

namespace sluice {

// The result of one optimizer step, which is the same on every rank.
struct StepResult {
  // The step's number, counted from 1.
  int64_t step = 0;
  // The total of the loss sums, divided by the total weight unless the reduction is kSum. It includes the auxiliary
  // losses, each times its coefficient.
  double loss = 0;
  // The norm of the gradient of `loss`, before clipping.
  double grad_norm = 0;
  // The learning rate. NaN for a torch::optim optimizer that was left at its own rate.
  double lr = 0;
  // Whether the weights were left alone, because the gradient was not finite or the total weight was zero.
  bool skipped = false;
  // The mean of each of the model's metrics and auxiliary losses.
  std::map<std::string, double> metrics;
  // The fp16 loss scale under which the step's gradients were computed. The other fields are unscaled.
  double loss_scale = 1;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_STEP_RESULT_H_
