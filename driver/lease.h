// Decides which of a driver's calls run: each at most once, and none that was meant for weights that are gone.

#ifndef SLUICE_DRIVER_LEASE_H_
#define SLUICE_DRIVER_LEASE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "sluice/driver/inbox.h"

namespace sluice {

class Leases {
 public:
  Leases();

  // Ends the one before.
  std::string Grant();

  // None if the order is to be run, after which Remember() takes its answer. `steps` is how many the weights have had.
  std::optional<SharedAnswer> Intercept(const Order& order, int64_t steps);
  void Remember(const SharedAnswer& answer) { answer_ = answer; }

 private:
  // Different in every process, and the start of all its leases.
  const std::string incarnation_;
  int64_t granted_ = 0;
  std::string current_;
  // Of the latest call.
  int64_t sequence_ = 0;
  uint64_t fingerprint_ = 0;
  SharedAnswer answer_;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_LEASE_H_
