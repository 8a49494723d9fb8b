#ifndef SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
#define SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace sluice {

// A sum whose bits do not depend on the order or the grouping of its terms, of which it takes up to 2^32. Each square
// is cut to 32 bits and added, as an integer, to those with the same exponent.
class SumOfSquares {
 public:
  void Add(float term) {
    const auto bits = std::bit_cast<uint32_t>(term);
    const uint32_t exponent = bits >> 23 & 0xff;
    const uint64_t mantissa = (bits & 0x7fffff) | (exponent == 0 ? 0 : 0x800000);
    bins_[exponent] += mantissa * mantissa >> kDropped;
  }

  std::string Serialise() const { return {reinterpret_cast<const char*>(bins_.data()), sizeof(bins_)}; }

  void Merge(std::string_view serialised) {
    Bins other = {};
    std::memcpy(other.data(), serialised.data(), std::min(serialised.size(), sizeof(other)));
    for (size_t i = 0; i < other.size(); ++i) bins_[i] += other[i];
  }

  // Infinite if any term was not finite.
  double Total() const {
    double total = bins_.back() == 0 ? 0 : INFINITY;
    for (int exponent = 0; exponent < 255; ++exponent) {
      total += std::ldexp(static_cast<double>(bins_[exponent]), 2 * (std::max(exponent, 1) - 150) + kDropped);
    }
    return total;
  }

 private:
  using Bins = std::array<uint64_t, 256>;
  static constexpr int kDropped = 16;

  Bins bins_ = {};
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_SUM_OF_SQUARES_H_
