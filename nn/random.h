#ifndef SLUICE_NN_RANDOM_H_
#define SLUICE_NN_RANDOM_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "ATen/core/Generator.h"
#include "ATen/core/Tensor.h"
#include "sluice/base/hash.h"

namespace sluice {

// Keys the random numbers of the microbatch at `position` among those of `step`, over all replicas. Both are from 0.
constexpr uint64_t MicrobatchKey(uint64_t seed, int64_t step, int64_t position) {
  return HashNumber(HashNumber(seed, step), position);
}

// Borrows the default generators of the CPU and of a device, and puts their state back when it ends.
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
