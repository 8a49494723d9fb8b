#include "sluice/engine/execution/input_prefetcher.h"

#include <functional>

#include "sluice/nn/backend/dispatch.h"
#include "sluice/runtime/streams.h"

namespace sluice {

InputPrefetcher::InputPrefetcher(at::Device device) : device_(device) {}

void InputPrefetcher::Load(const Batch& batch, bool inputs, bool targets) {
  if (!device_.is_cpu() && !stream_)
    stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
  Clear();
  host_batch_ = batch;
  const auto upload = std::bind_front(&InputPrefetcher::CopyToDevice, this);
  for (const Microbatch& data : batch) {
    batch_.push_back(
        {inputs ? MapTensors(data.input, upload) : Value(), targets ? MapTensors(data.target, upload) : Value()});
    for (const auto& [name, value] : data.side_inputs) batch_.back().side_inputs[name] = MapTensors(value, upload);
    if (stream_) arrivals_.emplace_back(device_.type()).record(*stream_);
  }
}

at::Tensor InputPrefetcher::CopyToDevice(const at::Tensor& tensor) const {
  // Always a copy, since a layer or the loss may change it in place.
  if (!stream_ || !tensor.is_cpu())
    return tensor.detach().to(at::device(device_), /*non_blocking=*/false, /*copy=*/true);
  const c10::StreamGuard on(*stream_);
  return Upload(tensor.detach(), device_);
}

const Microbatch& InputPrefetcher::Get(int index) {
  const Microbatch& data = batch_[index];
  if (!stream_) return data;
  const c10::Stream current = CurrentStream(device_);
  arrivals_[index].block(current);
  for (const Value* part : {&data.input, &data.target}) RecordStream(TensorsOf(*part), current);
  for (const auto& [name, value] : data.side_inputs) RecordStream(TensorsOf(value), current);
  return data;
}

void InputPrefetcher::Clear() {
  batch_.clear();
  host_batch_.clear();
  arrivals_.clear();
}

}  // namespace sluice
