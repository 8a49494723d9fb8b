// Helpers for CUDA streams, written against LibTorch's device-independent interface.

#ifndef SLUICE_RUNTIME_STREAMS_H_
#define SLUICE_RUNTIME_STREAMS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "c10/core/Event.h"
#include "c10/core/StreamGuard.h"
#include "c10/core/impl/VirtualGuardImpl.h"

namespace sluice {

inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Returns a high-priority stream from LibTorch's pool, so that a transfer does not queue behind the thread blocks of a
// long kernel.
inline c10::Stream TransferStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

// The streams for copies between host memory and a GPU, one for each direction. They come from the pool of low
// priority, so neither is ever one that waits for another rank.
struct CopyStreams {
  explicit CopyStreams(c10::Device device)
      : to_host(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)),
        to_device(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

  c10::Stream to_host;
  c10::Stream to_device;
};

// Makes all later work on `follower` wait for the work queued on `leader` so far, like PyTorch's wait_stream().
inline void WaitStream(c10::Stream follower, c10::Stream leader) {
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

// Like PyTorch's record_stream(): when one of the tensors is freed, its memory is not reused until `stream` has
// finished the work queued by then.
inline void RecordStream(const std::vector<at::Tensor>& tensors, c10::Stream stream) {
  const c10::impl::VirtualGuardImpl runtime(stream.device_type());
  for (const at::Tensor& tensor : tensors) runtime.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace sluice

#endif  // SLUICE_RUNTIME_STREAMS_H_
