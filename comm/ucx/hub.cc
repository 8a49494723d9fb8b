#include "sluice/comm/ucx/hub.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <unordered_map>

#include "sluice/base/clock.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/ucx/progress.h"
#include "sluice/comm/ucx/worker.h"

namespace sluice {
namespace {

constexpr unsigned kHeaderHandler = 1;

// The tag and sender of a message, sent in front of its header.
struct Envelope {
  uint64_t tag;
  int64_t sender;
};

// All UCX calls, and so all callbacks, happen while a UcxProgress::Turn on `progress_` is held.
class Hub final : public UcxHub {
 public:
  Hub(int rank, std::unique_ptr<UcxWorker> worker, std::vector<std::string> addresses, bool one_host)
      : rank_(rank),
        one_host_(one_host),
        addresses_(std::move(addresses)),
        endpoints_(addresses_.size()),
        worker_(std::move(worker)),
        progress_(*worker_, [this] { return AcceptMessages(); }) {}

  ~Hub() override {
    subscription_.reset();
    progress_.Stop();
    CloseEndpoints();
    worker_.reset();
  }

  absl::Status Start(Session& session) {
    subscription_ = session.OnFailure([this](const absl::Status& failure) {
      const UcxProgress::Turn turn(progress_);
      failure_.Update(failure);
    });
    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kHeaderHandler,
                                         .flags = UCP_AM_FLAG_WHOLE_MSG,
                                         .cb = OnHeader,
                                         .arg = this};
    SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_worker_set_am_recv_handler(worker_->get(), &handler), "setting a handler"));
    progress_.Start();
    return absl::OkStatus();
  }

  absl::Status Connect(int peer) override {
    const UcxProgress::Turn turn(progress_);
    return EnsureEndpoint(peer);
  }

  absl::Status Post(int peer, uint64_t tag, std::string header, const std::vector<at::Tensor>& tensors,
                    const std::shared_ptr<int>& in_flight) override {
    UcxProgress::Turn turn(progress_);
    SLUICE_RETURN_IF_ERROR(EnsureEndpoint(peer));
    // The tensors are sent first, so that the receiver finds them when the header wakes it.
    for (size_t i = 0; i < tensors.size(); ++i) BeginSend({peer, HashNumber(tag, i), tensors[i]}, in_flight);
    Begin({.peer = peer, .pending = in_flight, .envelope = {tag, rank_}, .header = std::move(header)},
          [&](Operation& operation, ucp_request_param_t& parameters) {
            parameters.cb.send = OnSent;
            parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
            parameters.flags = UCP_AM_SEND_FLAG_EAGER;
            return ucp_am_send_nbx(endpoints_[peer], kHeaderHandler, &operation.envelope, sizeof(Envelope),
                                   operation.header.data(), operation.header.size(), &parameters);
          });
    // Within a host the receiver fetches the data itself. Over a network the sender has to push it.
    if (*in_flight > 0 && !one_host_) turn.HandOver();
    return failure_;
  }

  absl::Status AwaitZero(const std::shared_ptr<int>& in_flight) override {
    UcxProgress::Turn turn(progress_);
    return Await(turn, [&] { return *in_flight == 0; });
  }

  absl::StatusOr<Message> Collect(uint64_t tag) override {
    UcxProgress::Turn turn(progress_);
    SLUICE_RETURN_IF_ERROR(Await(turn, [&] {
      const auto found = arrivals_.find(tag);
      return found != arrivals_.end() && *found->second.pending == 0;
    }));
    return std::move(arrivals_.extract(tag).mapped().message);
  }

  absl::Status Exchange(std::span<const TaggedTransfer> sends, std::span<const TaggedTransfer> receives) override {
    const auto pending = std::make_shared<int>();
    UcxProgress::Turn turn(progress_);
    for (const TaggedTransfer& transfer : sends) SLUICE_RETURN_IF_ERROR(EnsureEndpoint(transfer.peer));
    for (const TaggedTransfer& transfer : sends) BeginSend(transfer, pending);
    for (const TaggedTransfer& transfer : receives) BeginReceive(transfer, pending);
    return Await(turn, [&] { return *pending == 0; });
  }

 private:
  struct Arrival {
    Message message;
    // How many of the message's tensors have not arrived yet.
    std::shared_ptr<int> pending = std::make_shared<int>();
  };

  // A UCX request in flight, with the memory that it uses.
  struct Operation {
    int peer;
    // The counter of unfinished requests that includes this request.
    std::shared_ptr<int> pending;
    at::Tensor tensor;
    bool receives;
    Envelope envelope;
    std::string header;
    Hub* owner;
    std::list<Operation>::iterator self;
    void* request;
  };

  template <typename Done>
  absl::Status Await(UcxProgress::Turn& turn, const Done& done) {
    turn.Await([&] { return !failure_.ok() || done(); });
    return failure_;
  }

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

  void BeginSend(const TaggedTransfer& transfer, const std::shared_ptr<int>& pending) {
    Begin({transfer.peer, pending, transfer.tensor}, [&](Operation&, ucp_request_param_t& parameters) {
      parameters.cb.send = OnSent;
      return ucp_tag_send_nbx(endpoints_[transfer.peer], transfer.tensor.const_data_ptr(), transfer.tensor.nbytes(),
                              transfer.tag, &parameters);
    });
  }

  void BeginReceive(const TaggedTransfer& transfer, const std::shared_ptr<int>& pending) {
    Begin({transfer.peer, pending, transfer.tensor, /*receives=*/true},
          [&](Operation&, ucp_request_param_t& parameters) {
            parameters.cb.recv = OnReceived;
            return ucp_tag_recv_nbx(worker_->get(), transfer.tensor.mutable_data_ptr(), transfer.tensor.nbytes(),
                                    transfer.tag, ~ucp_tag_t{0}, &parameters);
          });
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
    Envelope envelope = {};
    std::memcpy(&envelope, prefix, std::min(prefix_size, sizeof(envelope)));
    static_cast<Hub*>(self)->headers_.emplace_back(envelope, std::string(static_cast<char*>(data), size));
    return UCS_OK;
  }

  static void OnEndpointError(void* argument, ucp_ep_h endpoint, ucs_status_t status) {
    auto& self = *static_cast<Hub*>(argument);
    self.LosePeer(static_cast<int>(std::ranges::find(self.endpoints_, endpoint) - self.endpoints_.begin()), status);
  }

  absl::Status EnsureEndpoint(int peer) {
    if (endpoints_[peer] != nullptr || !failure_.ok()) return failure_;
    // Without error handling, UCX aborts the process when a peer dies.
    const ucp_ep_params_t parameters{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                   UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                   UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                     .address = reinterpret_cast<const ucp_address_t*>(addresses_[peer].data()),
                                     .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                     .err_handler = {OnEndpointError, this}};
    const ucs_status_t status = ucp_ep_create(worker_->get(), &parameters, &endpoints_[peer]);
    if (status != UCS_OK) LosePeer(peer, status);
    return failure_;
  }

  // Allocates the tensors of the messages whose headers have arrived, and posts their receives. Returns whether there
  // were any such messages.
  bool AcceptMessages() {
    if (headers_.empty()) return false;
    for (const auto& [envelope, header] : std::exchange(headers_, {})) {
      absl::StatusOr<UnpackedMessage> unpacked = UnpackMessage(header, at::kCPU);
      failure_.Update(unpacked.status());
      if (!unpacked.ok()) break;
      Arrival& arrival = arrivals_[envelope.tag];
      arrival.message = std::move(unpacked->message);
      for (size_t i = 0; i < unpacked->to_fill.size(); ++i) {
        BeginReceive({static_cast<int>(envelope.sender), HashNumber(envelope.tag, i), unpacked->to_fill[i]},
                     arrival.pending);
      }
    }
    return true;
  }

  void CloseEndpoints() {
    std::vector<void*> receives;
    for (const Operation& operation : operations_) {
      if (operation.receives) receives.push_back(operation.request);
    }
    for (void* request : receives) ucp_request_cancel(worker_->get(), request);
    const absl::Duration deadline = MonotonicNow() + absl::Milliseconds(500);
    for (ucp_ep_h endpoint : endpoints_) {
      if (endpoint == nullptr) continue;
      const ucp_request_param_t parameters{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
      void* request = ucp_ep_close_nbx(endpoint, &parameters);
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS && MonotonicNow() < deadline)
        ucp_worker_progress(worker_->get());
      ucp_request_free(request);
    }
  }

  const int rank_;
  const bool one_host_;
  const std::vector<std::string> addresses_;
  std::vector<ucp_ep_h> endpoints_;
  absl::Status failure_;
  std::list<Operation> operations_;
  std::list<Operation> ended_;
  std::vector<std::pair<Envelope, std::string>> headers_;
  // Incoming messages by tag, kept until Collect() takes them.
  std::unordered_map<uint64_t, Arrival> arrivals_;
  std::unique_ptr<UcxWorker> worker_;
  UcxProgress progress_;
  std::shared_ptr<void> subscription_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<UcxHub>> UcxHub::Open(Session& session) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> domains, session.AllGather(SharedMemoryDomain()));
  const bool one_host = std::ranges::count(domains, domains[0]) == std::ssize(domains);
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<UcxWorker> worker, UcxWorker::Create(one_host, session.interface()));
  SLUICE_ASSIGN_OR_RETURN(std::vector<std::string> addresses, session.AllGather(worker->address()));
  auto hub = std::make_shared<Hub>(session.rank(), std::move(worker), std::move(addresses), one_host);
  SLUICE_RETURN_IF_ERROR(hub->Start(session));
  return hub;
}

}  // namespace sluice
