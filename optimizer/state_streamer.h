// Optimizer offload: streams state that lives in pinned host memory through the device, a chunk at a time.

#ifndef SLUICE_OPTIMIZER_STATE_STREAMER_H_
#define SLUICE_OPTIMIZER_STATE_STREAMER_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/runtime/streams.h"

namespace sluice {

// While one chunk is updated, the next is uploaded and the last is downloaded. The host never waits.
class StateStreamer {
 public:
  using Update = std::function<void(Range chunk, const std::vector<at::Tensor>& on_device)>;

  // The chunks that are on the device at once.
  static constexpr int kSlots = 3;
  // Returns the elements in a chunk, on a rank that updates `elements` in all. It is a multiple of kBlock.
  static int64_t ChunkFor(int64_t elements);

  StateStreamer(at::Device device, int64_t elements) : streams_(device), chunk_(ChunkFor(elements)) {}

  // Calls `update` with copies on the device of each chunk of `state`, which are 1-D tensors of one size, and copies
  // the results back.
  void Stream(const std::vector<at::Tensor>& state, const Update& update);
  // Makes the current stream wait for all copies, and frees the chunks.
  void Finish();

 private:
  struct Chunk {
    Range range;
    std::vector<at::Tensor> on_host;
    std::vector<at::Tensor> on_device;
    // Marks the end of the chunk's last copy.
    c10::Event copied;
  };

  Chunk Upload(const std::vector<at::Tensor>& state, int64_t start) const;
  void Download(Chunk& chunk) const;
  // Frees the oldest chunks, until only `most` are left.
  void Retire(size_t most);
  c10::Stream ComputeStream() const { return CurrentStream(streams_.to_host.device()); }

  const CopyStreams streams_;
  const int64_t chunk_;
  std::vector<Chunk> downloading_;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_STATE_STREAMER_H_
