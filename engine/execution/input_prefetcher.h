// Copies a batch to a rank's device ahead of its use.
#ifndef SLUICE_ENGINE_EXECUTION_INPUT_PREFETCHER_H_
#define SLUICE_ENGINE_EXECUTION_INPUT_PREFETCHER_H_

#include <optional>
#include <vector>

#include "c10/core/Event.h"
#include "c10/core/Stream.h"
#include "sluice/engine/batch.h"

namespace sluice {

// For a GPU, the microbatches go through pinned memory on a stream of their own, so the host does not wait, and the
// later microbatches arrive while the earlier ones are computed.
class InputPrefetcher {
 public:
  explicit InputPrefetcher(at::Device device);

  // Starts to copy a batch: its side inputs, and its inputs and targets if the flags ask for them.
  void Load(const Batch& batch, bool inputs, bool targets);
  // Returns the device's copy of a loaded microbatch, without autograd history and ready for the current stream.
  const Microbatch& Get(int index);
  // Returns a loaded microbatch as the caller gave it. The reference is valid until Clear().
  const Microbatch& OnHost(int index) const { return host_batch_[index]; }
  void Clear();

 private:
  at::Tensor CopyToDevice(const at::Tensor& tensor) const;

  const at::Device device_;
  std::optional<c10::Stream> stream_;
  Batch batch_;
  Batch host_batch_;
  std::vector<c10::Event> arrivals_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_INPUT_PREFETCHER_H_
