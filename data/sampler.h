// Chooses the samples of each training step, in order or shuffled.
#ifndef SLUICE_DATA_SAMPLER_H_
#define SLUICE_DATA_SAMPLER_H_

#include <cstdint>
#include <optional>
#include <vector>

namespace sluice {

// Returns where a shuffle of 0 to size - 1, which `key` fixes, puts `index`.
int64_t Permute(int64_t index, int64_t size, uint64_t key);

// One source of a mix, whose samples are numbered after those of the sources before it.
struct MixShare {
  int64_t samples;
  double weight;
};

// The order is a pure function of the fields, so it is the same on every rank and needs no memory per sample.
struct Sampler {
  // Returns the indices of the samples of `step`, which counts from 0. A batch at the end of an epoch continues into
  // the next epoch, which has its own shuffle.
  std::vector<int64_t> Step(int64_t step) const;
  // Returns how many samples were taken before `step`, over all epochs.
  int64_t Position(int64_t step) const;

  int64_t samples = 1;
  int64_t batch_size = 1;
  // If unset, the samples are taken in order.
  std::optional<uint64_t> shuffle_seed;
  // If set, the total number of samples to take, over all epochs. The last batch may then be short.
  std::optional<int64_t> limit;
  // The step and the Position() at which a resumed job continues. Its earlier steps may have had another batch size.
  int64_t first_step = 0;
  int64_t first_position = 0;
  // If this is not empty, the sources take evenly spaced turns in proportion to their weights, and each goes through
  // its own samples in epochs of its own.
  std::vector<MixShare> mix;
};

}  // namespace sluice

#endif  // SLUICE_DATA_SAMPLER_H_
