#include "sluice/comm/nccl/nccl_communicator.h"

#include <cstdlib>
#include <map>
#include <utility>

#include "ATen/ops/empty.h"
#include "c10/core/DeviceGuard.h"
#include "cuda_runtime_api.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/nccl/handle.h"
#include "sluice/comm/nccl/native.h"
#include "sluice/comm/poll.h"
#include "sluice/rpc/mailbox.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/streams.h"

namespace sluice {
namespace {

cudaStream_t Native(c10::Stream stream) { return static_cast<cudaStream_t>(stream.native_handle()); }

// Checks that no two ranks share a GPU. GPUs are compared by UUID, since each rank may see only its own, as device 0.
// NCCL treats ranks with different NCCL_HOSTIDs as separate hosts, which is how tests share a GPU on purpose.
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

// Sets the options that NCCL reads only from the environment, and only once. Values that the user has set are kept.
void ConfigureNccl(const std::string& interface) {
  // The prefix "=" asks NCCL for an exact match of the interface's name.
  if (!interface.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*overwrite=*/0);
  // Makes all communicators on a device launch their kernels in the host's order, on which all ranks agree.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);
}

std::vector<Transfer> AllWith(int peer, const std::vector<at::Tensor>& tensors) {
  std::vector<Transfer> transfers;
  transfers.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) transfers.push_back({peer, tensor});
  return transfers;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Session& session, at::Device device, Membership membership, std::shared_ptr<Mailbox> mailbox)
      : Communicator(session, device, std::move(membership)), mailbox_(std::move(mailbox)) {}

  // Waits for the transfers that are still queued on the GPU, which closing the NcclHandle would cut short.
  ~NcclCommunicator() override {
    if (nccl_ == nullptr) return;
    const Session::Interruption waiting(session(), "its last transfers");
    OnDevice([&] {
      for (const auto& [peer, stream] : receive_streams_) WaitStream(Current(), stream);
      SLUICE_RETURN_IF_ERROR(Flush());
      return AwaitStream(MonotonicNow() + kClosingTimeout);
    }).IgnoreError();
  }

  // Creates a separate NCCL communicator for the group. Unlike with ncclCommSplit(), only the group's members take
  // part.
  static absl::StatusOr<std::unique_ptr<Communicator>> Open(Session& session, at::Device device, Membership membership,
                                                            std::shared_ptr<Mailbox> mailbox) {
    auto communicator = std::make_unique<NcclCommunicator>(session, device, std::move(membership), std::move(mailbox));
    if (communicator->size() > 1) SLUICE_RETURN_IF_ERROR(communicator->OnDevice([&] { return communicator->Start(); }));
    return communicator;
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Split(Membership membership) override {
    return Open(session(), device(), std::move(membership), mailbox_);
  }

  absl::Status Connect(std::span<const int> peers) override {
    for (const int peer : peers) SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    return OnDevice([&] {
      // NCCL connects at the first transfer in each direction. Within one NCCL group, their order does not matter.
      std::vector<Transfer> sends;
      std::vector<Transfer> receives;
      for (const int peer : peers) {
        sends.push_back({peer, at::empty({1}, at::device(device()).dtype(at::kByte))});
        receives.push_back({peer, at::empty({1}, at::device(device()).dtype(at::kByte))});
      }
      SLUICE_RETURN_IF_ERROR(Exchange(sends, receives));
      return Synchronize();
    });
  }

  absl::Status Send(int peer, Message message) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    return OnDevice([&] {
      SLUICE_ASSIGN_OR_RETURN(std::string header, PackMessage(message, device()));
      SLUICE_RETURN_IF_ERROR(Post(peer, std::move(header)));
      if (message.tensors.empty()) return absl::OkStatus();
      const c10::Stream stream = StreamFor(send_streams_, peer);
      WaitStream(stream, Current());
      RecordStream(message.tensors, stream);
      return Issue(AllWith(peer, message.tensors), {}, stream);
    });
  }

  absl::Status Flush() override {
    return OnDevice([&] {
      for (const auto& [peer, stream] : send_streams_) WaitStream(Current(), stream);
      return session().status();
    });
  }

  absl::StatusOr<PendingMessage> Receive(int peer) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(const std::string header, Take(peer));
    return OnDevice([&]() -> absl::StatusOr<PendingMessage> {
      const c10::Stream stream = StreamFor(receive_streams_, peer);
      // Allocates on the receive stream. Memory from the caller's stream may still be in use there, and the receive
      // would have to wait for that work.
      const c10::StreamGuard allocate_on(stream);
      SLUICE_ASSIGN_OR_RETURN(UnpackedMessage unpacked, UnpackMessage(header, device()));
      auto arrived = std::make_shared<c10::Event>(device().type());
      if (!unpacked.to_fill.empty()) {
        SLUICE_RETURN_IF_ERROR(Issue({}, AllWith(peer, unpacked.to_fill), stream));
        arrived->record(stream);
      }
      return [this, arrived, unpacked = std::move(unpacked)]() mutable {
        return OnDevice([&]() -> absl::StatusOr<Message> {
          arrived->block(Current());
          RecordStream(std::exchange(unpacked.to_fill, {}), Current());
          return std::move(unpacked.message);
        });
      };
    });
  }

  absl::Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    if (sends.empty() && receives.empty()) return absl::OkStatus();
    return OnDevice([&] { return Issue(sends, receives, Current()); });
  }

  absl::StatusOr<bool> RunNative(const Collective& operation) override {
    const NcclCall call = size() > 1 ? NativeCall(operation, size()) : nullptr;
    if (!call) return false;
    SLUICE_RETURN_IF_ERROR(OnDevice(
        [&] { return nccl_->Issue([&](ncclComm_t communicator) { return call(communicator, Native(Current())); }); }));
    return true;
  }

  absl::Status Synchronize() override {
    return OnDevice([&] { return AwaitStream(absl::InfiniteDuration()); });
  }

 private:
  static constexpr absl::Duration kClosingTimeout = absl::Seconds(30);

  absl::Status AwaitStream(absl::Duration deadline) {
    return PollWhile([&]() -> absl::StatusOr<bool> {
      // Query the stream before the session: a stream also becomes idle when an abort ends its kernels.
      const bool dry = Current().query();
      SLUICE_RETURN_IF_ERROR(session().status());
      return !dry && MonotonicNow() < deadline;
    });
  }
  absl::Status Start() {
    SLUICE_ASSIGN_OR_RETURN(const std::string id, rank() == 0 ? NcclHandle::NewId() : Take(0));
    for (int peer = 1; rank() == 0 && peer < size(); ++peer) SLUICE_RETURN_IF_ERROR(Post(peer, id));
    SLUICE_ASSIGN_OR_RETURN(nccl_, NcclHandle::Create(session(), id, rank(), size()));
    return absl::OkStatus();
  }

  absl::Status Post(int peer, std::string letter) {
    return mailbox_->Post(GlobalRank(peer), membership().id, std::move(letter));
  }
  absl::StatusOr<std::string> Take(int peer) { return mailbox_->Take(GlobalRank(peer), membership().id); }

  template <typename Function>
  std::invoke_result_t<Function> OnDevice(const Function& function) {
    return CatchExceptions([&] {
      const c10::DeviceGuard guard(device());
      return function();
    });
  }

  c10::Stream Current() const { return CurrentStream(device()); }

  c10::Stream StreamFor(std::map<int, c10::Stream>& streams, int peer) const {
    if (!streams.contains(peer)) streams.emplace(peer, TransferStream(device()));
    return streams.at(peer);
  }

  // Everything moves as bytes, since NCCL has no bool, int16 or complex.
  absl::Status Issue(std::span<const Transfer> sends, std::span<const Transfer> receives, c10::Stream stream) {
    return nccl_->Issue([&](ncclComm_t communicator) {
      ncclResult_t result = ncclSuccess;
      const auto post = [&](auto call, std::span<const Transfer> transfers) {
        for (const auto& [peer, tensor] : transfers) {
          if (result == ncclSuccess || result == ncclInProgress)
            result = call(tensor.data_ptr(), tensor.nbytes(), ncclUint8, peer, communicator, Native(stream));
        }
      };
      post(ncclSend, sends);
      post(ncclRecv, receives);
      return result;
    });
  }

  const std::shared_ptr<Mailbox> mailbox_;
  // Null in a group of one.
  std::unique_ptr<NcclHandle> nccl_;
  std::map<int, c10::Stream> send_streams_;
  std::map<int, c10::Stream> receive_streams_;
};

}  // namespace

int ComputeCapability(int device) {
  cudaDeviceProp properties = {};
  return cudaGetDeviceProperties(&properties, device) == cudaSuccess ? properties.major : 0;
}

absl::StatusOr<std::unique_ptr<Communicator>> OpenNcclCommunicator(Session& session, at::Device device) {
  if (device.is_cpu() || !device.has_index())
    return absl::FailedPreconditionError("NCCL needs a GPU with an index, such as cuda:0");
  if (session.world_size() > 1) SLUICE_RETURN_IF_ERROR(NcclHandle::CheckVersion());
  ConfigureNccl(session.interface());
  SLUICE_RETURN_IF_ERROR(CheckOwnGpu(session, device));
  SLUICE_ASSIGN_OR_RETURN(std::shared_ptr<Mailbox> mailbox, Mailbox::Open(session));
  return NcclCommunicator::Open(session, device, Membership::World(session), std::move(mailbox));
}

}  // namespace sluice
