#include "sluice/data/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/numeric/int128.h"
#include "sluice/base/hash.h"

namespace sluice {
namespace {

// Returns which source has the draw at `position`, and how many draws that source has had before.
std::pair<size_t, int64_t> TurnAt(const std::vector<MixShare>& mix, int64_t position) {
  constexpr int kBits = 40;
  for (size_t source = 0; source + 1 < mix.size(); ++source) {
    double rest = 0;
    for (size_t i = source; i < mix.size(); ++i) rest += mix[i].weight;
    const auto share = static_cast<int64_t>(std::ldexp(mix[source].weight / rest, kBits));
    const auto draws = [&](int64_t count) {
      return static_cast<int64_t>((absl::int128(count) * share + (int64_t{1} << (kBits - 1))) >> kBits);
    };
    if (draws(position + 1) > draws(position)) return {source, draws(position)};
    position -= draws(position);
  }
  return {mix.size() - 1, position};
}

}  // namespace

// A Feistel network over the next power of four, applied repeatedly until the result is below `size` (cycle walking).
int64_t Permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int kRounds = 6;
  const int half = (std::bit_width(static_cast<uint64_t>(size)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (HashNumber(HashNumber(key, round), right) & mask));
    }
    index = static_cast<int64_t>((left << half) | right);
  } while (index >= size);
  return index;
}

int64_t Sampler::Position(int64_t step) const {
  const int64_t position = first_position + (step - first_step) * batch_size;
  return limit ? std::min(position, std::max(*limit, first_position)) : position;
}

std::vector<int64_t> Sampler::Step(int64_t step) const {
  std::vector<int64_t> chosen;
  for (int64_t position = Position(step); position < Position(step + 1); ++position) {
    const auto [source, draw] = mix.empty() ? std::pair(size_t{0}, position) : TurnAt(mix, position);
    const int64_t size = mix.empty() ? samples : mix[source].samples;
    int64_t first = 0;
    for (size_t i = 0; i < source; ++i) first += mix[i].samples;
    chosen.push_back(first + (shuffle_seed ? Permute(draw % size, size, HashNumber(*shuffle_seed + source, draw / size))
                                           : draw % size));
  }
  return chosen;
}

}  // namespace sluice
