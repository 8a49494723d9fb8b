// Data as numbered samples, and ways to make one data set from others.

#ifndef SLUICE_DATA_DATASET_H_
#define SLUICE_DATA_DATASET_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/batch.h"
#include "sluice/models/flops.h"

namespace sluice {

struct Dataset {
  // Returns the indices of these samples' sequences.
  std::vector<int64_t> SequencesOf(std::span<const int64_t> some) const;

  int64_t samples = 0;
  // Makes a microbatch of the sequences with these indices, like Task::read.
  std::function<absl::StatusOr<Microbatch>(std::span<const int64_t> sequences)> read;
  std::function<SequenceSize(int64_t sequence)> size_of;
  // A sample is one sequence, except that preference pair i is the sequences 2i and 2i + 1.
  int sequences_per_sample = 1;
};

// Returns a data set of `count` samples, whose sample i is sample `index_of(i)` of `whole`.
Dataset Select(const Dataset& whole, int64_t count, const std::function<int64_t(int64_t)>& index_of);
// Returns `whole` without the samples in `left_out`, which is sorted.
Dataset Without(const Dataset& whole, std::vector<int64_t> left_out);
// Returns the samples to train on, and `count` samples to hold out: the last ones, or with a seed random ones.
std::pair<Dataset, Dataset> HoldOut(const Dataset& whole, int64_t count, std::optional<uint64_t> seed);
// Numbers the samples of several data sets in a row. If there are two or more, their samples must be rows of tokens.
Dataset Concatenate(const std::vector<Dataset>& parts);

}  // namespace sluice

#endif  // SLUICE_DATA_DATASET_H_
