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
    // False too for what is not a number.
    bool ok() const { return difference <= allowed; }

    std::string name;
    // The worst of any element.
    double difference = 0;
    // The reference's largest magnitude.
    double largest = 0;
    double allowed = 0;
  };

  bool ok() const;
  // A table, and a line with the verdict.
  std::string ToString() const;

  Row loss;
  // One for each trainable parameter.
  std::vector<Row> gradients;
  // Of the layout that was checked.
  std::string schedule;
};

// Collective. Makes a pipeline and takes `batch`, the microbatches of all replicas, forward and backward through it.
// Then rank 0 does the same with the whole model, the same weights and random keys, ATen's own operations and plain
// autograd: on its own device or, if that runs out of memory, on the CPU. All ranks get the report. A mismatch is no
// error.
//
// A gradient may differ by `tolerance` times its largest magnitude, plus a hundredth of that for the largest of the
// whole model, since one that should be zero is all rounding. 16-bit parameters are allowed eight of their rounding
// steps. Random numbers differ between kinds of device and under tensor parallelism, so turn dropout off there.
absl::StatusOr<VerifyReport> Verify(Session& session, const Model& model, const PipelineOptions& options,
                                    const Batch& batch, double tolerance = 1e-4);

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_VERIFY_H_
