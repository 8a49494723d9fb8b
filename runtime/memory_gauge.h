#ifndef SLUICE_RUNTIME_MEMORY_GAUGE_H_
#define SLUICE_RUNTIME_MEMORY_GAUGE_H_

#include <cstdint>

#include "c10/core/Allocator.h"
#include "c10/core/Device.h"

namespace sluice {

// Counts the bytes of the tensors that are made on a device while it lives. Only one may live at a time. On a GPU, the
// process's own peak starts anew.
class MemoryGauge {
 public:
  explicit MemoryGauge(c10::Device device);
  MemoryGauge(const MemoryGauge&) = delete;
  MemoryGauge& operator=(const MemoryGauge&) = delete;
  ~MemoryGauge();

  int64_t now() const { return Read(/*peak=*/false) - start_; }
  int64_t peak() const { return Read(/*peak=*/true) - start_; }

 private:
  int64_t Read(bool peak) const;

  const c10::Device device_;
  c10::Allocator* const replaced_;
  int64_t start_ = 0;
};

// What the tensors on a GPU hold now.
int64_t AllocatedBytes(c10::Device device);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_MEMORY_GAUGE_H_
