// Seeds LibTorch's default generators, so that random numbers do not depend on the layout.

#ifndef SLUICE_NN_RANDOM_H_
#define SLUICE_NN_RANDOM_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "ATen/core/Generator.h"
#include "ATen/core/Tensor.h"
#include "sluice/base/hash.h"

namespace sluice {

// Returns the seed for the microbatch at `position` among all data-parallel replicas' microbatches of `step`. Both
// count from 0.
constexpr uint64_t MicrobatchKey(uint64_t seed, int64_t step, int64_t position) {
  return HashNumber(HashNumber(seed, step), position);
}

// Saves the state of the default generators of the CPU and of a device, and restores it when the scope ends.
class RandomScope {
 public:
  explicit RandomScope(at::Device device);
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;
  ~RandomScope();

  void Seed(uint64_t key);

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

}  // namespace sluice

#endif  // SLUICE_NN_RANDOM_H_
