// Which samples a step takes.
#ifndef SLUICE_DATA_SAMPLER_H_
#define SLUICE_DATA_SAMPLER_H_

#include <cstdint>
#include <optional>
#include <vector>

namespace sluice {

// A pure function of its fields, so it is the same on every rank and needs no memory for the corpus.
struct Sampler {
  // The samples of `step`, from 0. A batch runs on into the next epoch, which is shuffled anew.
  std::vector<int64_t> Step(int64_t step) const;
  // How many samples were taken before it, over all epochs.
  int64_t Position(int64_t step) const;

  int64_t samples = 1;
  int64_t batch_size = 1;
  // Unset: in order.
  std::optional<uint64_t> shuffle_seed;
  // Stop after so many, with a short last batch.
  std::optional<int64_t> limit;
  // Where a resumed job goes on. Its earlier steps may have had another batch size.
  int64_t first_step = 0;
  int64_t first_position = 0;
};

}  // namespace sluice

#endif  // SLUICE_DATA_SAMPLER_H_
