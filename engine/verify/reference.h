// Runs a whole model in one process, with none of the engine: no stages, buckets, deferred gradients or fused kernels.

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
  // The gradients of the trainable parameters, on the CPU.
  TensorsByName gradients;
};

// Returns the mean of the main loss over `batch` at `weights`, and the gradients, which include the auxiliary losses'.
// The random numbers are those of a pipeline that has taken `step` steps. A 16-bit `precision` means autocast. Throws
// on failure.
MeanLoss ReferenceLoss(Session& session, const Model& model, const TensorsByName& weights, const Batch& batch,
                       uint64_t seed, at::Device device, int64_t step = 0, at::ScalarType precision = at::kFloat);

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_REFERENCE_H_
