#include "sluice/rpc/regroup/seating.h"

#include <algorithm>
#include <ranges>

namespace sluice {

std::vector<int> ChooseWorkers(std::map<int, std::string> hosts, int workers, size_t seats, int leader) {
  std::map<std::string, std::vector<int>> by_host;
  for (const auto& [worker, host] : hosts) by_host[host].push_back(worker);
  const auto neighbours_stay = [&](int worker) {
    return hosts.contains((worker + 1) % workers) && hosts.contains((worker + workers - 1) % workers);
  };
  for (int worker = workers - 1; worker >= 0; --worker) {
    if (!hosts.contains(worker) || hosts[worker] == hosts[leader]) continue;
    const std::vector<int>& together = by_host[hosts[worker]];
    if (hosts.size() - together.size() < seats || !std::ranges::all_of(together, neighbours_stay)) continue;
    for (const int spare : together) hosts.erase(spare);
  }
  for (const bool may_empty_a_host : {false, true}) {
    for (int worker = workers - 1; worker >= 0 && hosts.size() > seats; --worker) {
      if (worker == leader || !hosts.contains(worker)) continue;
      if (may_empty_a_host || std::ranges::count(std::views::values(hosts), hosts[worker]) > 1) hosts.erase(worker);
    }
  }
  const auto chosen = std::views::keys(hosts);
  return {chosen.begin(), chosen.end()};
}

}  // namespace sluice
