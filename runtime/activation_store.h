// Activation offload: moves the tensors that a forward pass has saved to pinned host memory and back.

#ifndef SLUICE_RUNTIME_ACTIVATION_STORE_H_
#define SLUICE_RUNTIME_ACTIVATION_STORE_H_

#include <functional>
#include <memory>
#include <vector>

#include "ATen/core/Tensor.h"
#include "sluice/runtime/streams.h"

namespace sluice {

// Holds one microbatch's saved tensors on a GPU. Call StartOffload(), FinishOffload(), StartReload() and FinishReload()
// in that order. None makes the host wait, and a copy overlaps the work that is queued between its start and its
// finish.
class ActivationStore {
 public:
  // Returns a tensor like the one that was kept, without autograd history. It must not be called between
  // FinishOffload() and FinishReload(), and throws if the tensor was changed in place.
  using Kept = std::function<at::Tensor()>;

  // While a Scope exists, the gradient rules of this thread keep their saved tensors in `store`, unless that is null.
  class Scope {
   public:
    explicit Scope(ActivationStore* store);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    ActivationStore* const outer_;
  };

  static ActivationStore* current();

  explicit ActivationStore(const CopyStreams& streams) : streams_(streams), copied_(streams.to_host.device_type()) {}

  // The tensor's memory is freed once the result and its copies are gone.
  Kept Keep(const at::Tensor& tensor);

  // Memory that anything else still holds, such as a parameter, stays where it is.
  void StartOffload();
  void FinishOffload();
  void StartReload();
  void FinishReload();

 private:
  struct View;
  struct Buffer {
    // All bytes of one storage, on the device and on the host.
    at::Tensor on_device;
    at::Tensor on_host;
    std::vector<std::shared_ptr<View>> views;
  };

  c10::Stream ComputeStream() const { return CurrentStream(streams_.to_host.device()); }

  const CopyStreams streams_;
  c10::Event copied_;
  std::vector<std::weak_ptr<View>> views_;
  std::vector<Buffer> buffers_;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_ACTIVATION_STORE_H_
