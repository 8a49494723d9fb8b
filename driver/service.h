// The gRPC handlers of driver.proto's service. They check the token, reassemble streamed pieces, and queue each call in
// an Inbox.

#ifndef SLUICE_DRIVER_SERVICE_H_
#define SLUICE_DRIVER_SERVICE_H_

#include <memory>

#include "sluice/driver/call_queue.h"
#include "sluice/rpc/hosted_service.h"

namespace sluice {

class DriverService : public HostedService {
 public:
  static std::shared_ptr<DriverService> New();

  CallQueue& queue() { return queue_; }
  void Close() override { queue_.Close(absl::AbortedError("the job has ended")); }

 private:
  CallQueue queue_;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_SERVICE_H_
