// A UCX context and worker, configured for Sluice.
#ifndef SLUICE_COMM_UCX_WORKER_H_
#define SLUICE_COMM_UCX_WORKER_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ucp/api/ucp.h"

namespace sluice {

absl::Status UcxStatus(ucs_status_t status, std::string_view doing);

// For one thread at a time.
class UcxWorker {
 public:
  // With `shared_memory_only` it opens no socket. The user's own UCX_TLS and UCX_NET_DEVICES win over both arguments.
  static absl::StatusOr<std::unique_ptr<UcxWorker>> Create(bool shared_memory_only, const std::string& interface);
  ~UcxWorker();

  ucp_worker_h get() const { return worker_; }
  // What a peer needs to make an endpoint.
  const std::string& address() const { return address_; }
  // Readable when an armed worker has events.
  int event_fd() const { return event_fd_; }

 private:
  UcxWorker() = default;

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  std::string address_;
  int event_fd_ = -1;
};

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_WORKER_H_
