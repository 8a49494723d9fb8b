// A model with everything that is hard to cut: tuples and dicts, integer and strided tensors, a skip connection, an
// input used on some microbatches only, a weight tied three ways, a frozen layer, a change in place, and dropout.
#ifndef SLUICE_TESTS_CASES_AWKWARD_MODEL_H_
#define SLUICE_TESTS_CASES_AWKWARD_MODEL_H_

#include <map>
#include <string>
#include <vector>

#include "sluice/engine/pipeline.h"
#include "sluice/nn/layer.h"

namespace sluice {

// It has 9 layers.
Model AwkwardModel(double dropout);

// Microbatches of different sizes and lengths, some of whose targets are masked.
Batch AwkwardBatch(int microbatches, int seed);

// ForwardBackward(), then Step().
absl::Status RunStep(Pipeline& pipeline, const Batch& batch);

struct Reference {
  double loss = 0;
  std::map<std::string, at::Tensor> gradients;
};

// The mean loss and its gradients at the initial weights, by plain autograd on the CPU and with none of the engine.
Reference PlainAutograd(const std::vector<Batch>& batches, uint64_t seed);

}  // namespace sluice

#endif  // SLUICE_TESTS_CASES_AWKWARD_MODEL_H_
