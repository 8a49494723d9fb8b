#include "sluice/engine/feeder.h"

#include <functional>

#include "sluice/comm/streams.h"
#include "sluice/nn/backend.h"

namespace sluice {

Feeder::Feeder(at::Device device) : device_(device) {}

void Feeder::Load(const Batch& batch, bool inputs, bool targets) {
  if (!device_.is_cpu() && !stream_)
    stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
  Clear();
  const auto upload = std::bind_front(&Feeder::CopyToDevice, this);
  for (const Microbatch& data : batch) {
    batch_.push_back(
        {inputs ? MapTensors(data.input, upload) : Value(), targets ? MapTensors(data.target, upload) : Value()});
    host_targets_.push_back(data.target);
    if (stream_) arrivals_.emplace_back(device_.type()).record(*stream_);
  }
}

at::Tensor Feeder::CopyToDevice(const at::Tensor& tensor) const {
  // Always a copy, since a layer or the loss may change it in place.
  if (!stream_ || !tensor.is_cpu())
    return tensor.detach().to(at::device(device_), /*non_blocking=*/false, /*copy=*/true);
  const c10::StreamGuard on(*stream_);
  return Upload(tensor.detach(), device_);
}

const Microbatch& Feeder::Get(int index) {
  const Microbatch& data = batch_[index];
  if (!stream_) return data;
  const c10::Stream current = CurrentStream(device_);
  arrivals_[index].block(current);
  for (const Value* part : {&data.input, &data.target}) KeepFromAllocator(TensorsOf(*part), current);
  return data;
}

void Feeder::Clear() {
  batch_.clear();
  host_targets_.clear();
  arrivals_.clear();
}

}  // namespace sluice
