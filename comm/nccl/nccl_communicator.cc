#include "sluice/comm/nccl/nccl_communicator.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "ATen/ops/empty.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/Event.h"
#include "c10/core/StreamGuard.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "cuda_runtime_api.h"
#include "sluice/base/status.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/nccl/handle.h"
#include "sluice/comm/poll.h"
#include "sluice/rpc/mailbox.h"

namespace sluice {
namespace {

cudaStream_t Native(c10::Stream stream) { return static_cast<cudaStream_t>(stream.native_handle()); }

// Makes what `follower` does from now on wait for what `leader` has been given so far.
void Join(c10::Stream follower, c10::Stream leader) {
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

// By UUID, since each rank may see only its own GPU, as device 0. NCCL_HOSTID makes NCCL take ranks for separate hosts,
// which is how tests share a GPU on purpose.
absl::Status CheckOwnGpu(Session& session, at::Device device) {
  cudaDeviceProp properties = {};
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, device.index()); error != cudaSuccess) {
    return absl::InternalError(absl::StrCat("CUDA: ", cudaGetErrorString(error)));
  }
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::string own =
      std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes)) + (host_id == nullptr ? "" : host_id);
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> gpus, session.AllGather(own));
  std::map<std::string, int> users;
  for (int rank = 0; rank < session.world_size(); ++rank) {
    if (const auto [first, fresh] = users.emplace(gpus[rank], rank); !fresh) {
      return BadInput("ranks ", first->second, " and ", rank, " would share one GPU on host ",
                      session.members()[rank].host, "; start one rank for each GPU, or set train.device=cpu");
    }
  }
  return absl::OkStatus();
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Session& session, at::Device device, std::unique_ptr<Mailbox> mailbox,
                   std::unique_ptr<NcclHandle> nccl)
      : Communicator(session, device), runtime_(device.type()), mailbox_(std::move(mailbox)), nccl_(std::move(nccl)) {}

  absl::Status Connect(std::span<const int> peers) override {
    for (const int peer : peers) SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    if (peers.empty()) return absl::OkStatus();
    return OnDevice([&] {
      // NCCL shakes hands at the first transfer in each direction. In one group, their order does not matter.
      const at::Tensor scratch = at::empty({2 * std::ssize(peers)}, at::device(device()).dtype(at::kByte));
      SLUICE_RETURN_IF_ERROR(nccl_->Issue([&](ncclComm_t communicator) {
        auto* byte = scratch.mutable_data_ptr<uint8_t>();
        for (const int peer : peers) {
          if (const ncclResult_t sent = ncclSend(byte++, 1, ncclUint8, peer, communicator, Native(Current()));
              Failed(sent))
            return sent;
          if (const ncclResult_t got = ncclRecv(byte++, 1, ncclUint8, peer, communicator, Native(Current()));
              Failed(got))
            return got;
        }
        return ncclSuccess;
      }));
      return Synchronize();
    });
  }

  absl::Status Send(int peer, Message message) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    return OnDevice([&] {
      SLUICE_ASSIGN_OR_RETURN(std::string header, PackMessage(message, device()));
      SLUICE_RETURN_IF_ERROR(mailbox_->Post(peer, std::move(header)));
      if (message.tensors.empty()) return absl::OkStatus();
      const c10::Stream stream = StreamFor(send_streams_, peer);
      Join(stream, Current());
      KeepFromAllocator(message.tensors, stream);
      return Transfer(ncclSend, message.tensors, peer, stream);
    });
  }

  absl::Status Flush() override {
    return OnDevice([&] {
      for (const auto& [peer, stream] : send_streams_) Join(Current(), stream);
      return session().status();
    });
  }

  absl::StatusOr<PendingMessage> Receive(int peer) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(const std::string header, mailbox_->Take(peer));
    return OnDevice([&]() -> absl::StatusOr<PendingMessage> {
      const c10::Stream stream = StreamFor(receive_streams_, peer);
      // Memory from the caller's stream may still be in use there, and the receive would have to wait for that.
      const c10::StreamGuard allocate_on(stream);
      SLUICE_ASSIGN_OR_RETURN(UnpackedMessage unpacked, UnpackMessage(header, device()));
      auto arrived = std::make_shared<c10::Event>(device().type());
      if (!unpacked.to_fill.empty()) {
        SLUICE_RETURN_IF_ERROR(Transfer(ncclRecv, unpacked.to_fill, peer, stream));
        arrived->record(stream);
      }
      return [this, arrived, unpacked = std::move(unpacked)]() mutable {
        return OnDevice([&]() -> absl::StatusOr<Message> {
          arrived->block(Current());
          KeepFromAllocator(std::exchange(unpacked.to_fill, {}), Current());
          return std::move(unpacked.message);
        });
      };
    });
  }

  absl::Status Synchronize() override {
    return OnDevice([&] {
      return PollWhile([&]() -> absl::StatusOr<bool> {
        // In this order: a stream also runs dry when an abort cuts its kernels short.
        const bool dry = Current().query();
        SLUICE_RETURN_IF_ERROR(session().status());
        return !dry;
      });
    });
  }

 private:
  static bool Failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

  template <typename Function>
  std::invoke_result_t<Function> OnDevice(const Function& function) {
    return CatchExceptions([&] {
      const c10::DeviceGuard guard(device());
      return function();
    });
  }

  c10::Stream Current() const { return runtime_.getStream(device()); }

  // High priority, so that a transfer does not queue behind a long kernel's blocks.
  c10::Stream StreamFor(std::map<int, c10::Stream>& streams, int peer) const {
    if (!streams.contains(peer))
      streams.emplace(peer, runtime_.getStreamFromGlobalPool(device(), /*isHighPriority=*/true));
    return streams.at(peer);
  }

  // Once freed, the tensors' memory is not reused until `stream` has done all that it was given by then.
  void KeepFromAllocator(const std::vector<at::Tensor>& tensors, c10::Stream stream) const {
    for (const at::Tensor& tensor : tensors) runtime_.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }

  // Everything moves as bytes, since NCCL has no bool, int16 or complex.
  template <typename Call>
  absl::Status Transfer(Call call, const std::vector<at::Tensor>& tensors, int peer, c10::Stream stream) {
    return nccl_->Issue([&](ncclComm_t communicator) {
      for (const at::Tensor& tensor : tensors) {
        const ncclResult_t result =
            call(tensor.data_ptr(), tensor.nbytes(), ncclUint8, peer, communicator, Native(stream));
        if (Failed(result)) return result;
      }
      return ncclSuccess;
    });
  }

  const c10::impl::VirtualGuardImpl runtime_;
  const std::unique_ptr<Mailbox> mailbox_;
  const std::unique_ptr<NcclHandle> nccl_;
  std::map<int, c10::Stream> send_streams_;
  std::map<int, c10::Stream> receive_streams_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> OpenNcclCommunicator(Session& session, at::Device device) {
  if (device.is_cpu() || !device.has_index())
    return absl::FailedPreconditionError("NCCL needs a GPU with an index, such as cuda:0");
  return CatchExceptions([&]() -> absl::StatusOr<std::unique_ptr<Communicator>> {
    const c10::DeviceGuard guard(device);
    SLUICE_RETURN_IF_ERROR(CheckOwnGpu(session, device));
    SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<Mailbox> mailbox, Mailbox::Open(session));
    SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<NcclHandle> nccl, NcclHandle::Create(session));
    return std::make_unique<NcclCommunicator>(session, device, std::move(mailbox), std::move(nccl));
  });
}

}  // namespace sluice
