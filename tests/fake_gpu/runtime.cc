// Makes the double a LibTorch device type, with the streams and events that CUDA has.
#include <atomic>
#include <utility>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/detail/PrivateUse1HooksInterface.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/fake_gpu/memory.h"
#include "sluice/tests/fake_gpu/stream.h"

namespace sluice::fake_gpu {
namespace {

struct Event {
  bool timed;
  std::shared_ptr<Mark> mark;
};

Stream& Own(const c10::Stream& stream) { return Stream::Get(stream.device_index(), stream.id()); }

const std::shared_ptr<Mark>& MarkOf(void* event) { return static_cast<Event*>(event)->mark; }

class Runtime final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(controls().device_count);
  }

  c10::Device getDevice() const override { return {type(), static_cast<c10::DeviceIndex>(Stream::CurrentDevice())}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    Stream::CurrentDevice() = static_cast<unsigned char>(device.index());
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.has_index() && device.index() < deviceCount(), "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, Stream::CurrentId(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  // Like LibTorch's, the pool has 32 streams and hands them out in turn.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, 1 + taken_++ % 32);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(Stream::CurrentId(stream.device_index()), stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return &Own(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    if (!Own(stream).Query()) return false;
    // This is how Communicator::Synchronize() waits.
    if (Own(stream).TakeNewWork()) ++controls().host_synchronisations;
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override { SynchroniseHost(Own(stream)); }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    DeviceMemory().recordStream(pointer, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event{flag == c10::EventFlag::BACKEND_DEFAULT};
    static_cast<Event*>(*event)->mark = Own(stream).Record();
  }
  void block(void* event, const c10::Stream& stream) const override { Own(stream).Wait(MarkOf(event)); }
  bool queryEvent(void* event) const override { return MarkOf(event)->Query(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(static_cast<Event*>(start)->timed && static_cast<Event*>(end)->timed,
                "timing is disabled for this event");
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "the event is not ready");
    return absl::ToDoubleMilliseconds(MarkOf(end)->time - MarkOf(start)->time);
  }

 private:
  mutable std::atomic<int> taken_ = 0;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator_; }
  bool isPinnedPtr(const void* address) const override { return IsPinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory(); }

 private:
  const at::Generator generator_ = at::detail::createCPUGenerator();
};

[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("fake");
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  TreatAsCuda(c10::kPrivateUse1);
  c10::SetAllocator(c10::kPrivateUse1, &DeviceMemory());
  return true;
}();

}  // namespace
}  // namespace sluice::fake_gpu
