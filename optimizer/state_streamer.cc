#include "sluice/optimizer/state_streamer.h"

#include <algorithm>
#include <utility>

#include "ATen/ops/empty.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

int64_t StateStreamer::ChunkFor(int64_t elements) {
  constexpr int64_t kLargest = 1 << 23;
  return std::min(kLargest, (elements / (32 * kBlock) + 1) * kBlock);
}

StateStreamer::Chunk StateStreamer::Upload(const std::vector<at::Tensor>& state, int64_t start) const {
  const c10::Device device = streams_.to_device.device();
  Chunk chunk{{start, std::min(start + chunk_, state[0].numel())}, {}, {}, c10::Event(device.type())};
  for (const at::Tensor& whole : state) {
    chunk.on_host.push_back(Within(whole, chunk.range));
    chunk.on_device.push_back(at::empty({chunk.range.size()}, whole.options().device(device)));
  }
  WaitStream(streams_.to_device, ComputeStream());
  const c10::StreamGuard on_side(streams_.to_device);
  for (size_t i = 0; i < state.size(); ++i) chunk.on_device[i].copy_(chunk.on_host[i], /*non_blocking=*/true);
  chunk.copied.record(streams_.to_device);
  return chunk;
}

void StateStreamer::Download(Chunk& chunk) const {
  WaitStream(streams_.to_host, ComputeStream());
  const c10::StreamGuard on_side(streams_.to_host);
  for (size_t i = 0; i < chunk.on_host.size(); ++i) chunk.on_host[i].copy_(chunk.on_device[i], /*non_blocking=*/true);
  chunk.copied.record(streams_.to_host);
}

void StateStreamer::Retire(size_t most) {
  for (; downloading_.size() > most; downloading_.erase(downloading_.begin()))
    downloading_.front().copied.block(ComputeStream());
}

void StateStreamer::Stream(const std::vector<at::Tensor>& state, const Update& update) {
  Retire(kSlots - 2);
  std::vector<Chunk> uploading;
  for (uploading.push_back(Upload(state, 0)); !uploading.empty();) {
    Chunk chunk = std::move(uploading.back());
    uploading.pop_back();
    Retire(kSlots - 2);
    if (chunk.range.end < state[0].numel()) uploading.push_back(Upload(state, chunk.range.end));
    chunk.copied.block(ComputeStream());
    update(chunk.range, chunk.on_device);
    Download(downloading_.emplace_back(std::move(chunk)));
  }
}

void StateStreamer::Finish() { Retire(0); }

}  // namespace sluice
