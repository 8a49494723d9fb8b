// Hashes that are the same in every process and release, for seeding random generators and comparing state across
// ranks.
#ifndef SLUICE_BASE_HASH_H_
#define SLUICE_BASE_HASH_H_

#include <cstdint>
#include <string_view>

namespace sluice {

// Mixes `value` into `seed` with SplitMix64's finaliser.
constexpr uint64_t HashNumber(uint64_t seed, uint64_t value) {
  uint64_t x = (seed * 0x9e3779b97f4a7c15ULL) ^ (value + 0x632be59bd9b4e019ULL);
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

constexpr uint64_t HashText(uint64_t seed, std::string_view text) {
  for (char c : text) seed = HashNumber(seed, static_cast<unsigned char>(c));
  return HashNumber(seed, text.size());
}

}  // namespace sluice

#endif  // SLUICE_BASE_HASH_H_
