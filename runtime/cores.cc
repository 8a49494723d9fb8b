#include "sluice/runtime/cores.h"

#include <algorithm>

#include "ATen/Parallel.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"

namespace sluice {

absl::Status TakeCores(Session& session, c10::DeviceType device, std::optional<int> threads) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> domains, session.AllGather(CoreDomain()));
  const auto own = domains.begin() + session.rank();
  const auto sharers = static_cast<int>(std::ranges::count(domains, *own));
  const int count = threads.value_or(CoreShare(sharers));
  if (device == c10::kCPU) PinToOwnCores(static_cast<int>(std::count(domains.begin(), own, *own)), sharers, count);
  at::set_num_threads(count);
  return absl::OkStatus();
}

}  // namespace sluice
