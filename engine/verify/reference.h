// A whole model in one process, with none of the engine: no stages, buckets, deferred gradients or tuned kernels.

#ifndef SLUICE_ENGINE_VERIFY_REFERENCE_H_
#define SLUICE_ENGINE_VERIFY_REFERENCE_H_

#include <map>
#include <string>

#include "sluice/engine/batch.h"
#include "sluice/nn/layer.h"
#include "sluice/rpc/session.h"

namespace sluice {

using TensorsByName = std::map<std::string, at::Tensor>;

struct MeanLoss {
  double value = 0;
  // Of the trainable parameters, on the CPU.
  TensorsByName gradients;
};

// At `weights`, with the random numbers of a pipeline's first step. It throws.
MeanLoss ReferenceLoss(Session& session, const Model& model, const TensorsByName& weights, const Batch& batch,
                       uint64_t seed, at::Device device);

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_REFERENCE_H_
