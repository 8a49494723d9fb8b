// Decides which of a driver's calls run. Each call runs at most once, and calls from a superseded driver or from before
// a restart of the job are refused.

#ifndef SLUICE_DRIVER_LEASE_H_
#define SLUICE_DRIVER_LEASE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "sluice/driver/call_queue.h"

namespace sluice {

class Leases {
 public:
  Leases();

  // Returns a new lease for a driver that connects, and invalidates the previous lease.
  std::string Grant();

  // Returns nullopt if the order should run, after which the caller passes its answer to Remember(). Otherwise returns
  // the cached answer for a retry, or an error. `steps`, the number of optimizer steps so far, goes into an error
  // message.
  std::optional<SharedAnswer> Intercept(const DriverCall& order, int64_t steps);
  void Remember(const SharedAnswer& answer) { answer_ = answer; }

 private:
  // A random prefix of all leases from this process, by which a lease from before a restart is recognized.
  const std::string incarnation_;
  int64_t granted_ = 0;
  std::string current_;
  // The sequence number, request hash and answer of the latest call.
  int64_t sequence_ = 0;
  uint64_t fingerprint_ = 0;
  SharedAnswer answer_;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_LEASE_H_
