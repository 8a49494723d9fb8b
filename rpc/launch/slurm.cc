#include "sluice/rpc/launch/slurm.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace sluice {

std::optional<std::string> FirstSlurmHost(std::string_view list) {
  std::string host;
  while (!list.empty() && list[0] != ',') {
    const size_t end = list[0] == '[' ? list.find(']') : 0;
    if (end == std::string_view::npos) return std::nullopt;
    host += list[0] == '[' ? list.substr(1, list.find_first_of(",-]") - 1) : list.substr(0, 1);
    list.remove_prefix(end + 1);
  }
  return host.empty() ? std::nullopt : std::optional(host);
}

std::optional<int> SlurmTasksOnNode(std::string_view list, int node) {
  for (const std::string_view item : absl::StrSplit(list, ',')) {
    const std::pair<std::string_view, std::string_view> halves = absl::StrSplit(absl::StripSuffix(item, ")"), "(x");
    int tasks = 0;
    int nodes = 1;
    if (!absl::SimpleAtoi(halves.first, &tasks) || (!halves.second.empty() && !absl::SimpleAtoi(halves.second, &nodes)))
      break;
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return std::nullopt;
}

}  // namespace sluice
