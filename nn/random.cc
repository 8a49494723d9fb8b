#include "sluice/nn/random.h"

#include <mutex>

#include "ATen/Context.h"

namespace sluice {

RandomScope::RandomScope(at::Device device) {
  saved_.emplace_back(at::globalContext().defaultGenerator(at::kCPU), at::Tensor());
  if (!device.is_cpu()) saved_.emplace_back(at::globalContext().defaultGenerator(device), at::Tensor());
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    state = generator.get_state();
  }
}

RandomScope::~RandomScope() {
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

void RandomScope::Seed(uint64_t key) {
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(key);
  }
}

}  // namespace sluice
