// The batches that a training loop takes: a dataset, the order of its samples, and their division into microbatches.

#ifndef SLUICE_DATA_DATA_SOURCE_H_
#define SLUICE_DATA_DATA_SOURCE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/dataset.h"
#include "sluice/data/packing.h"
#include "sluice/data/sampler.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// Steps count from 0. A step's microbatches do not depend on how many data-parallel replicas share them.
struct DataSource {
  // Returns the microbatches of all replicas.
  absl::StatusOr<Batch> ReadGlobalBatch(int64_t step) const;
  // Returns the microbatches of this rank's replica. They are left empty on a rank that needs no data.
  absl::StatusOr<Batch> ReadReplicaBatch(int64_t step, const Pipeline& pipeline) const;
  // Returns the size of each sequence of the step, over all replicas.
  std::vector<SequenceSize> Sizes(int64_t step) const;
  // Returns the samples of each microbatch, over all replicas.
  std::vector<std::vector<int64_t>> Divide(int64_t step) const;
  absl::StatusOr<Microbatch> Read(std::span<const int64_t> samples) const;

  Dataset dataset;
  Sampler sampler;
  // The number of microbatches in a step, over all replicas. A step with fewer samples has one microbatch per sample.
  int64_t microbatches = 1;
  // If set, a microbatch is one row without padding, and a step may need more than `microbatches`.
  std::optional<Packing> packing;
  // Whether a microbatch has the side input kRowLengths.
  bool gives_row_lengths = false;
};

}  // namespace sluice

#endif  // SLUICE_DATA_DATA_SOURCE_H_
