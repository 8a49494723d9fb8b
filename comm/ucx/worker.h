// A UCX context and worker, configured for Sluice.
#ifndef SLUICE_COMM_UCX_WORKER_H_
#define SLUICE_COMM_UCX_WORKER_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ucp/api/ucp.h"

namespace sluice {

// Converts a UCX status. An error becomes kInternal, with the message "UCX failed <doing>: <reason>".
absl::Status UcxStatus(ucs_status_t status, std::string_view doing);

// Owns a UCX context and its worker. Only one thread at a time may use it.
class UcxWorker {
 public:
  // Creates a worker that uses the network interface `interface`, or any if that is empty. With `shared_memory_only`
  // the worker opens no socket. The user's own UCX_TLS and UCX_NET_DEVICES override both arguments.
  static absl::StatusOr<std::unique_ptr<UcxWorker>> Create(bool shared_memory_only, const std::string& interface);
  ~UcxWorker();

  ucp_worker_h get() const { return worker_; }
  // The worker's address, which a peer needs to create an endpoint.
  const std::string& address() const { return address_; }
  // A file descriptor that becomes readable when the worker is armed and has events.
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
