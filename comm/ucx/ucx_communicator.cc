#include "sluice/comm/ucx/ucx_communicator.h"

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/ucx/worker.h"

namespace sluice {
namespace {

constexpr unsigned kHeaderHandler = 1;
constexpr int kSenderTagShift = 44;

// Precedes a header, since active messages are not ordered.
struct Envelope {
  // Counts the messages, and the tensors, that the sender has sent to this receiver before.
  uint64_t sequence;
  uint64_t first_tensor;
  int64_t sender;
};

ucp_tag_t TagOf(int64_t sender, uint64_t tensor) {
  return (static_cast<uint64_t>(sender) << kSenderTagShift) | (tensor & ((uint64_t{1} << kSenderTagShift) - 1));
}

// All UCX calls, and so all callbacks, happen under `mutex_`.
class UcxCommunicator final : public Communicator {
 public:
  UcxCommunicator(Session& session, std::unique_ptr<UcxWorker> worker, const std::vector<std::string>& addresses)
      : Communicator(session, at::kCPU), peers_(addresses.size()), worker_(std::move(worker)) {
    for (int peer = 0; peer < size(); ++peer) peers_[peer].address = addresses[peer];
  }

  ~UcxCommunicator() override {
    subscription_.reset();
    if (progress_.joinable()) {
      progress_.request_stop();
      ucp_worker_signal(worker_->get());
      progress_.join();
    }
    const absl::MutexLock lock(mutex_);
    CloseEndpoints();
    worker_.reset();
  }

  absl::Status Start() {
    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kHeaderHandler,
                                         .flags = UCP_AM_FLAG_WHOLE_MSG,
                                         .cb = OnHeader,
                                         .arg = this};
    SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_worker_set_am_recv_handler(worker_->get(), &handler), "setting a handler"));
    subscription_ = session().OnFailure([this](const absl::Status& failure) {
      const absl::MutexLock lock(mutex_);
      failure_.Update(failure);
    });
    progress_ = std::jthread([this](const std::stop_token& stop) { Progress(stop); });
    return absl::OkStatus();
  }

  absl::Status Connect(std::span<const int> peers) override {
    const absl::MutexLock lock(mutex_);
    for (const int peer : peers) {
      SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
      SLUICE_RETURN_IF_ERROR(EnsureEndpoint(peer));
    }
    return absl::OkStatus();
  }

  absl::Status Send(int peer, Message message) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(std::string header, PackMessage(message, device()));
    const absl::MutexLock lock(mutex_);
    SLUICE_RETURN_IF_ERROR(failure_);
    SLUICE_RETURN_IF_ERROR(EnsureEndpoint(peer));
    Peer& to = peers_[peer];
    const Envelope envelope{to.messages_sent++, to.tensors_sent, rank()};
    // Tensors first, so that the receiver finds them when the header wakes it.
    for (const at::Tensor& tensor : message.tensors) {
      Begin({.peer = peer, .pending = &sends_, .tensor = tensor}, [&](Operation&, ucp_request_param_t& parameters) {
        parameters.cb.send = OnSent;
        return ucp_tag_send_nbx(to.endpoint, tensor.const_data_ptr(), tensor.nbytes(), TagOf(rank(), to.tensors_sent++),
                                &parameters);
      });
    }
    Begin({.peer = peer, .pending = &sends_, .envelope = envelope, .header = std::move(header)},
          [&](Operation& operation, ucp_request_param_t& parameters) {
            parameters.cb.send = OnSent;
            parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
            parameters.flags = UCP_AM_SEND_FLAG_EAGER;
            return ucp_am_send_nbx(to.endpoint, kHeaderHandler, &operation.envelope, sizeof(Envelope),
                                   operation.header.data(), operation.header.size(), &parameters);
          });
    // What could not go at once needs the progress thread, which may have armed the worker for arrivals only.
    if (sends_ > 0) ucp_worker_signal(worker_->get());
    return failure_;
  }

  absl::Status Flush() override {
    const auto done = [&] { return sends_ == 0 || !failure_.ok(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&done));
    return failure_;
  }

  absl::StatusOr<PendingMessage> Receive(int peer) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    return [this, &from = peers_[peer], sequence = peers_[peer].receives_posted++]() -> absl::StatusOr<Message> {
      const auto done = [&] {
        const auto found = from.arrivals.find(sequence);
        return !failure_.ok() || (found != from.arrivals.end() && found->second.pending == 0);
      };
      const absl::MutexLock lock(mutex_, absl::Condition(&done));
      SLUICE_RETURN_IF_ERROR(failure_);
      return std::move(from.arrivals.extract(sequence).mapped().message);
    };
  }

  absl::Status Synchronize() override { return session().status(); }

 private:
  struct Arrival {
    Message message;
    // Tensors still on their way.
    int pending = 0;
  };

  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    uint64_t messages_sent = 0;
    uint64_t tensors_sent = 0;
    uint64_t receives_posted = 0;
    // By sequence number, until collected.
    std::map<uint64_t, Arrival> arrivals;
  };

  // A UCX request in flight, with the memory that it uses.
  struct Operation {
    int peer;
    // The count that it is part of.
    int* pending;
    at::Tensor tensor;
    Envelope envelope;
    std::string header;
    UcxCommunicator* owner;
    std::list<Operation>::iterator self;
    void* request;
  };

  template <typename Post>
  void Begin(Operation fresh, const Post& post) {
    ended_.clear();
    Operation& operation = operations_.emplace_front(std::move(fresh));
    operation.owner = this;
    operation.self = operations_.begin();
    ++*operation.pending;
    ucp_request_param_t parameters{
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .user_data = &operation,
        .memory_type = UCS_MEMORY_TYPE_HOST};
    void* request = post(operation, parameters);
    if (!UCS_PTR_IS_PTR(request)) return End(operation, UCS_PTR_STATUS(request));
    operation.request = request;
  }

  void End(Operation& operation, ucs_status_t status) {
    if (status != UCS_OK) LosePeer(operation.peer, status);
    --*operation.pending;
    operation.tensor.reset();
    // A callback can run inside the call that posted its request, so Begin() may still be using the operation.
    ended_.splice(ended_.end(), operations_, operation.self);
  }

  void LosePeer(int peer, ucs_status_t status) {
    failure_.Update(absl::UnavailableError(absl::StrCat("UCX lost rank ", peer, ": ", ucs_status_string(status))));
  }

  static void OnSent(void* request, ucs_status_t status, void* user_data) {
    auto& operation = *static_cast<Operation*>(user_data);
    operation.owner->End(operation, status);
    ucp_request_free(request);
  }

  static void OnReceived(void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* user_data) {
    OnSent(request, status, user_data);
  }

  static ucs_status_t OnHeader(void* self, const void* prefix, size_t prefix_size, void* data, size_t size,
                               const ucp_am_recv_param_t*) {
    Envelope envelope{.sender = -1};
    if (prefix_size == sizeof(envelope)) std::memcpy(&envelope, prefix, sizeof(envelope));
    static_cast<UcxCommunicator*>(self)->headers_.emplace_back(envelope, std::string(static_cast<char*>(data), size));
    return UCS_OK;
  }

  static void OnEndpointError(void* argument, ucp_ep_h endpoint, ucs_status_t status) {
    auto& self = *static_cast<UcxCommunicator*>(argument);
    self.LosePeer(static_cast<int>(std::ranges::find(self.peers_, endpoint, &Peer::endpoint) - self.peers_.begin()),
                  status);
  }

  absl::Status EnsureEndpoint(int peer) {
    if (peers_[peer].endpoint != nullptr) return absl::OkStatus();
    // Without error handling, UCX aborts the process when a peer dies.
    const ucp_ep_params_t parameters{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                   UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                   UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                     .address = reinterpret_cast<const ucp_address_t*>(peers_[peer].address.data()),
                                     .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                     .err_handler = {OnEndpointError, this}};
    const ucs_status_t status = ucp_ep_create(worker_->get(), &parameters, &peers_[peer].endpoint);
    if (status != UCS_OK) LosePeer(peer, status);
    ucp_worker_signal(worker_->get());
    return failure_;
  }

  // Allocates the tensors of a message whose header has come, and asks for them.
  absl::Status Accept(const Envelope& envelope, const std::string& header) {
    const int peer = static_cast<int>(envelope.sender);
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(UnpackedMessage unpacked, UnpackMessage(header, device()));
    Arrival& arrival = peers_[peer].arrivals[envelope.sequence];
    arrival.message = std::move(unpacked.message);
    uint64_t number = envelope.first_tensor;
    for (const at::Tensor& tensor : unpacked.to_fill) {
      Begin({.peer = peer, .pending = &arrival.pending, .tensor = tensor},
            [&](Operation&, ucp_request_param_t& parameters) {
              parameters.cb.recv = OnReceived;
              return ucp_tag_recv_nbx(worker_->get(), tensor.mutable_data_ptr(), tensor.nbytes(), TagOf(peer, number++),
                                      ~ucp_tag_t{0}, &parameters);
            });
    }
    return absl::OkStatus();
  }

  void Progress(const std::stop_token& stop) {
    int fruitless_rounds = 0;
    while (!stop.stop_requested()) {
      ucs_status_t armed = UCS_ERR_BUSY;
      {
        const absl::MutexLock lock(mutex_);
        const bool moved = ucp_worker_progress(worker_->get()) > 0 || !headers_.empty();
        for (const auto& [envelope, header] : std::exchange(headers_, {})) failure_.Update(Accept(envelope, header));
        fruitless_rounds = moved ? 0 : fruitless_rounds + 1;
        if (!moved) armed = ucp_worker_arm(worker_->get());
      }
      if (armed == UCS_OK) {
        pollfd event{.fd = worker_->event_fd(), .events = POLLIN};
        if (!stop.stop_requested()) poll(&event, 1, -1);
        fruitless_rounds = 0;
      } else if (fruitless_rounds > 4) {
        // The worker cannot be armed while a peer's queue is full. Leave the core to compute.
        absl::SleepFor(absl::Microseconds(50));
      }
    }
  }

  void CloseEndpoints() {
    std::vector<void*> receives;
    for (const Operation& operation : operations_) {
      if (operation.pending != &sends_) receives.push_back(operation.request);
    }
    for (void* request : receives) ucp_request_cancel(worker_->get(), request);
    const absl::Duration deadline = MonotonicNow() + absl::Milliseconds(500);
    for (const Peer& peer : peers_) {
      if (peer.endpoint == nullptr) continue;
      const ucp_request_param_t parameters{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
      void* request = ucp_ep_close_nbx(peer.endpoint, &parameters);
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS && MonotonicNow() < deadline)
        ucp_worker_progress(worker_->get());
      ucp_request_free(request);
    }
  }

  absl::Mutex mutex_;
  absl::Status failure_;
  std::vector<Peer> peers_;
  std::list<Operation> operations_;
  std::list<Operation> ended_;
  int sends_ = 0;
  std::vector<std::pair<Envelope, std::string>> headers_;
  std::unique_ptr<UcxWorker> worker_;
  std::shared_ptr<void> subscription_;
  std::jthread progress_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> OpenUcxCommunicator(Session& session, at::Device device) {
  if (!device.is_cpu()) return absl::FailedPreconditionError("UCX carries CPU tensors only");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> domains, session.AllGather(SharedMemoryDomain()));
  const bool one_host = std::ranges::count(domains, domains[0]) == std::ssize(domains);
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<UcxWorker> worker, UcxWorker::Create(one_host, session.options().interface));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, session.AllGather(worker->address()));
  auto communicator = std::make_unique<UcxCommunicator>(session, std::move(worker), addresses);
  SLUICE_RETURN_IF_ERROR(communicator->Start());
  return communicator;
}

}  // namespace sluice
