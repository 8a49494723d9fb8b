#include "sluice/runtime/activation_store.h"

#include <utility>

#include "ATen/ops/empty.h"
#include "absl/container/flat_hash_map.h"

namespace sluice {
namespace {

constinit thread_local ActivationStore* current_store = nullptr;

// Returns a tensor over the storage of `owner`, with a dtype, shape and position of its own.
at::Tensor Over(const at::Tensor& owner, caffe2::TypeMeta dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(owner.storage()), owner.key_set(), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace

struct ActivationStore::View {
  at::Tensor tensor;
  int64_t version;
  // What is needed to make the tensor again.
  caffe2::TypeMeta dtype = tensor.dtype();
  at::DimVector sizes{tensor.sizes()};
  at::DimVector strides{tensor.strides()};
  int64_t offset = tensor.storage_offset();
};

ActivationStore::Scope::Scope(ActivationStore* store) : outer_(std::exchange(current_store, store)) {}

ActivationStore::Scope::~Scope() { current_store = outer_; }

ActivationStore* ActivationStore::current() { return current_store; }

ActivationStore::Kept ActivationStore::Keep(const at::Tensor& tensor) {
  if (!tensor.defined()) return [] { return at::Tensor(); };
  if (tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_conj() || tensor.is_neg())
    return [kept = tensor.detach()] { return kept; };
  // Unlike detach(), this keeps no base of a view alive, but does share the version counter.
  at::Tensor alias = Over(tensor, tensor.dtype(), tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
  const auto view = std::make_shared<View>(std::move(alias), tensor._version());
  views_.push_back(view);
  return [view] {
    TORCH_CHECK(view->tensor._version() == view->version,
                "a tensor that is needed for the backward pass has been changed in place");
    return view->tensor;
  };
}

void ActivationStore::StartOffload() {
  absl::flat_hash_map<const c10::StorageImpl*, size_t> places;
  for (const std::weak_ptr<View>& each : std::exchange(views_, {})) {
    const std::shared_ptr<View> view = each.lock();
    if (view == nullptr || view->tensor._version() != view->version) continue;
    const size_t place = places.try_emplace(view->tensor.storage().unsafeGetStorageImpl(), places.size()).first->second;
    buffers_.resize(places.size());
    buffers_[place].views.push_back(view);
  }
  std::erase_if(buffers_, [](const Buffer& buffer) {
    return buffer.views[0]->tensor.storage().use_count() > buffer.views.size();
  });
  WaitStream(streams_.to_host, ComputeStream());
  const c10::StreamGuard on_side(streams_.to_host);
  for (Buffer& buffer : buffers_) {
    const at::Tensor& any = buffer.views[0]->tensor;
    const auto bytes = static_cast<int64_t>(any.storage().nbytes());
    buffer.on_device = Over(any, caffe2::TypeMeta::Make<uint8_t>(), bytes, 1, 0);
    buffer.on_host = at::empty({bytes}, at::dtype(at::kByte).pinned_memory(true));
    buffer.on_host.copy_(buffer.on_device, /*non_blocking=*/true);
  }
  copied_.record(streams_.to_host);
}

void ActivationStore::FinishOffload() {
  copied_.block(ComputeStream());
  for (Buffer& buffer : buffers_) {
    buffer.on_device.reset();
    for (const std::shared_ptr<View>& view : buffer.views) view->tensor.reset();
  }
}

void ActivationStore::StartReload() {
  for (Buffer& buffer : buffers_)
    buffer.on_device = at::empty(buffer.on_host.sizes(), at::device(streams_.to_device.device()).dtype(at::kByte));
  WaitStream(streams_.to_device, ComputeStream());
  const c10::StreamGuard on_side(streams_.to_device);
  for (const Buffer& buffer : buffers_) buffer.on_device.copy_(buffer.on_host, /*non_blocking=*/true);
  copied_.record(streams_.to_device);
}

void ActivationStore::FinishReload() {
  copied_.block(ComputeStream());
  for (const Buffer& buffer : std::exchange(buffers_, {})) {
    for (const std::shared_ptr<View>& view : buffer.views) {
      view->tensor = Over(buffer.on_device, view->dtype, view->sizes, view->strides, view->offset);
      view->version = view->tensor._version();
    }
  }
}

}  // namespace sluice
