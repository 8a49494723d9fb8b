#ifndef SLUICE_TRAINER_MEMORY_ESTIMATE_H_
#define SLUICE_TRAINER_MEMORY_ESTIMATE_H_

#include <vector>

#include "sluice/engine/schedule/schedule.h"
#include "sluice/trainer/job.h"

namespace sluice {

// In bytes of tensors. It leaves out the program itself and the temporaries of a single operation.
struct MemoryEstimate {
  // With their gradients and the optimizer's state.
  double parameters = 0;
  // At their peak.
  double activations = 0;
};

// By place in the pipeline, for the first rank of its tensor group, which has the most.
std::vector<MemoryEstimate> EstimateMemory(const Job& job, const Schedule& schedule);

}  // namespace sluice

#endif  // SLUICE_TRAINER_MEMORY_ESTIMATE_H_
