#include "sluice/driver/lease.h"

#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {

Leases::Leases() : incarnation_(NewToken().substr(0, 16) + "-") {}

std::string Leases::Grant() {
  sequence_ = 0;
  answer_ = nullptr;
  return current_ = absl::StrCat(incarnation_, ++granted_);
}

std::optional<SharedAnswer> Leases::Intercept(const DriverCall& order, int64_t steps) {
  const v1::Call& call = order.call;
  if (call.lease().empty() || call.sequence() < 1)
    return BadInput("a call needs the lease from Connect, and a sequence number from 1");
  if (!call.lease().starts_with(incarnation_)) {
    return absl::DataLossError(absl::StrCat("the job was restarted, and its weights are back at those after ",
                                            Count(steps, "step"), "; connect again to go on from there"));
  }
  if (call.lease() != current_) return absl::FailedPreconditionError("another driver has connected since this one");
  const uint64_t fingerprint = HashText(HashNumber(order.hash, static_cast<uint64_t>(order.kind)), order.request);
  if (call.sequence() == sequence_ && fingerprint == fingerprint_) return answer_;
  if (call.sequence() <= sequence_) {
    return absl::FailedPreconditionError(
        absl::StrCat("call ", call.sequence(), " is neither after call ", sequence_, " nor the same request again"));
  }
  sequence_ = call.sequence();
  fingerprint_ = fingerprint;
  answer_ = nullptr;
  return std::nullopt;
}

}  // namespace sluice
