#include "sluice/comm/communicator.h"

#include <numeric>

namespace sluice {

Membership Membership::World(const Session& session) {
  Membership world{std::vector<int>(session.world_size()), session.rank()};
  std::iota(world.ranks.begin(), world.ranks.end(), 0);
  return world;
}

}  // namespace sluice
