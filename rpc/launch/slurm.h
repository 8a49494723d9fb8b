// Reads Slurm's compressed lists.

#ifndef SLUICE_RPC_LAUNCH_SLURM_H_
#define SLUICE_RPC_LAUNCH_SLURM_H_

#include <optional>
#include <string>
#include <string_view>

namespace sluice {

// Returns the first host of a node list, such as "gpu03" for "gpu[03-07,11],login1".
std::optional<std::string> FirstSlurmHost(std::string_view list);

// The number of tasks on the node with that index, from a list such as "2(x3),1".
std::optional<int> SlurmTasksOnNode(std::string_view list, int node);

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_SLURM_H_
