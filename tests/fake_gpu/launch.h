#ifndef SLUICE_TESTS_FAKE_GPU_LAUNCH_H_
#define SLUICE_TESTS_FAKE_GPU_LAUNCH_H_

#include <optional>
#include <utility>

#include "ATen/core/Tensor.h"
#include "sluice/tests/fake_gpu/stream.h"

namespace sluice::fake_gpu {

// One of LibTorch's operations on the double, and its view of its operands.
class Launch {
 public:
  explicit Launch(std::string name, int64_t multiply_adds = 0) : launched_{std::move(name), multiply_adds} {}

  // A CPU tensor over the same memory, once the stream has got this far.
  at::Tensor OnHost(const at::Tensor& tensor, bool writes);
  at::Tensor ToDevice(const at::Tensor& result);

  at::Device device() const { return device_.value_or(at::Device(at::kPrivateUse1, 0)); }
  Stream& stream() const { return Stream::Current(device().index()); }

 private:
  const Launched launched_;
  std::optional<at::Device> device_;
  Clock clock_;
};

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_LAUNCH_H_
