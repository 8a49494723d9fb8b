// A device's streams, through LibTorch's interface for any device type.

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

// Of high priority, so that a transfer does not queue behind a long kernel's blocks.
inline c10::Stream TransferStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

// Makes what `follower` does from now on wait for what `leader` has been given so far.
inline void JoinStreams(c10::Stream follower, c10::Stream leader) {
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

// Once freed, the tensors' memory is not reused until `stream` has done all that it was given by then.
inline void KeepFromAllocator(const std::vector<at::Tensor>& tensors, c10::Stream stream) {
  const c10::impl::VirtualGuardImpl runtime(stream.device_type());
  for (const at::Tensor& tensor : tensors) runtime.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace sluice

#endif  // SLUICE_RUNTIME_STREAMS_H_
