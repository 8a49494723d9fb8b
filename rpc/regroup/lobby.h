// The service at which workers gather for a generation, and at which latecomers then wait for the next one.
#ifndef SLUICE_RPC_REGROUP_LOBBY_H_
#define SLUICE_RPC_REGROUP_LOBBY_H_

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "sluice/proto/recovery.grpc.pb.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

// Thread-safe.
class Lobby final : private proto::Lobby::Service {
 public:
  // A worker counts as present until it has not knocked for `absence`. A generation's size is a multiple of `multiple`.
  Lobby(std::string token, absl::Duration absence, int multiple)
      : token_(std::move(token)), absence_(absence), multiple_(multiple) {}
  ~Lobby() override;

  // Fills in the port of `address`.
  absl::Status Listen(Address& address, const TlsFiles& tls);
  // What the Knock RPC does, for the leader itself.
  proto::Seat Admit(const proto::Visitor& visitor);

  struct Attendance {
    int present = 0;
    // Whether all of them have opened the job's model and data.
    bool ready = true;
  };
  Attendance Count() const;
  // Gives ranks to as many of the launcher's `workers` as are present and the multiple allows, in their order.
  // `leader` is always among them. Returns false, and seats nobody, if that makes fewer than `least`.
  bool SeatWorkers(int workers, int leader, int least);
  // Whether so many workers are waiting that a new generation would be larger than this one.
  bool CanGrow() const;

 private:
  struct Guest {
    proto::Visitor visitor;
    absl::Duration seen;
    int rank = -1;
  };

  grpc::Status Knock(grpc::ServerContext* context, const proto::Visitor* visitor, proto::Seat* seat) override;
  bool IsPresent(const Guest& guest) const;

  const std::string token_;
  const absl::Duration absence_;
  const int multiple_;
  mutable absl::Mutex mutex_;
  std::map<int, Guest> guests_ ABSL_GUARDED_BY(mutex_);
  // Both are set when the workers are seated.
  int world_size_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t fingerprint_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_REGROUP_LOBBY_H_
