#include "sluice/data/sampler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "sluice/base/hash.h"

namespace sluice {
namespace {

// A keyed permutation of 0 to size - 1: a Feistel network over the next power of four, applied repeatedly until the
// result is below `size` (cycle walking).
uint64_t Permute(uint64_t index, uint64_t size, uint64_t key) {
  constexpr int kRounds = 6;
  const int half = (std::bit_width(size) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (HashNumber(HashNumber(key, round), right) & mask));
    }
    index = (left << half) | right;
  } while (index >= size);
  return index;
}

}  // namespace

int64_t Sampler::Position(int64_t step) const {
  const int64_t position = first_position + (step - first_step) * batch_size;
  return limit ? std::min(position, std::max(*limit, first_position)) : position;
}

std::vector<int64_t> Sampler::Step(int64_t step) const {
  std::vector<int64_t> chosen;
  for (int64_t position = Position(step); position < Position(step + 1); ++position) {
    const int64_t index = position % samples;
    chosen.push_back(shuffle_seed
                         ? static_cast<int64_t>(Permute(index, samples, HashNumber(*shuffle_seed, position / samples)))
                         : index);
  }
  return chosen;
}

}  // namespace sluice
