// Chooses the workers that get ranks in a generation. The others wait as spares.
#ifndef SLUICE_RPC_REGROUP_SEATING_H_
#define SLUICE_RPC_REGROUP_SEATING_H_

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace sluice {

// `hosts` has the host of each worker that is present, by its rank among the launcher's `workers`. Returns `seats` of
// them in order, with `leader` among them.
//
// A host serves its part of a snapshot, and its copy of the previous host's part, only if it has a seated worker. So
// the spares are first whole hosts whose neighbours stay, which keeps tensor-parallel groups on their hosts, and then
// workers whose host keeps another.
std::vector<int> ChooseWorkers(std::map<int, std::string> hosts, int workers, size_t seats, int leader);

}  // namespace sluice

#endif  // SLUICE_RPC_REGROUP_SEATING_H_
