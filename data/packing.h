// Microbatches without padding: examples lie end to end in one row, with their lengths as a side input.

#ifndef SLUICE_DATA_PACKING_H_
#define SLUICE_DATA_PACKING_H_

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/data/dataset.h"

namespace sluice {

struct Packing {
  // Divides examples into microbatches of nearly equal cost, and returns each one's indices in `sizes`, in ascending
  // order. There are at least `fewest` microbatches, which must not be more than the examples.
  std::vector<std::vector<int64_t>> Divide(std::span<const SequenceSize> sizes, int64_t fewest) const;

  // The most tokens in a microbatch, which no example may exceed.
  int64_t capacity;
  // Microbatches are added this many at a time, until the examples fit.
  int64_t increment = 1;
  std::function<double(SequenceSize)> cost;
};

// Reads rows of tokens as one row, with the side input kDocumentLengths if there are several.
absl::StatusOr<Microbatch> ReadAsOneRow(const Dataset& dataset, std::span<const int64_t> samples);

}  // namespace sluice

#endif  // SLUICE_DATA_PACKING_H_
