// Checks a layout against plain autograd in one process.

#ifndef SLUICE_ENGINE_VERIFY_VERIFY_H_
#define SLUICE_ENGINE_VERIFY_VERIFY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

struct VerifyReport {
  struct Row {
    // Also false if the difference is NaN.
    bool ok() const { return difference <= allowed; }

    std::string name;
    // The largest absolute difference of any element.
    double difference = 0;
    // The reference's largest magnitude.
    double largest = 0;
    double allowed = 0;
  };

  bool ok() const;
  // Returns a table of the rows, and a line with the verdict.
  std::string ToString() const;

  Row loss;
  // One for each trainable parameter.
  std::vector<Row> gradients;
  // The name of the schedule that was checked.
  std::string schedule;
};

// Collective. Makes an fp32 pipeline and takes `batch`, the microbatches of all replicas, forward and backward through
// it. Then rank 0 does the same with the whole model, the same weights and random seeds, ATen's own operations and
// plain autograd: on its own device or, if that runs out of memory, on the CPU. All ranks get the report. A mismatch
// shows in the report, and is not an error.
//
// A gradient may differ by `tolerance` times the sum of its own largest magnitude and 1% of the largest in the whole
// model, since a gradient that should be zero is all rounding error. For 16-bit parameters, the tolerance is at least
// eight times the dtype's epsilon. Random numbers differ between kinds of device and under tensor parallelism, so turn
// dropout off there.
absl::StatusOr<VerifyReport> Verify(Session& session, const Model& model, const PipelineOptions& options,
                                    const Batch& batch, double tolerance = 1e-4);

// Like the other Verify(), for a running pipeline of `model`, at its present weights and in its own precision. Call it
// between two steps. It leaves no gradients, but buffers change as in any forward pass.
absl::StatusOr<VerifyReport> Verify(Pipeline& pipeline, const Model& model, const Batch& batch,
                                    double tolerance = 1e-4);

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_VERIFY_H_
