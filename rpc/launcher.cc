#include "sluice/rpc/launcher.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "sluice/base/status.h"
#include "sluice/rpc/address.h"

namespace sluice {
namespace {

std::optional<std::string> Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

absl::StatusOr<std::optional<int>> Number(std::optional<int> flag, const char* name) {
  const std::optional<std::string> text = Variable(name);
  if (flag || !text) return flag;
  int value = 0;
  if (!absl::SimpleAtoi(*text, &value)) return BadInput(name, " must be a whole number, not \"", *text, "\"");
  return value;
}

}  // namespace

absl::StatusOr<Launch> DetectLaunch(const LaunchFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(const std::optional<int> rank, Number(flags.rank, "RANK"));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<int> world_size, Number(flags.world_size, "WORLD_SIZE"));
  Launch launch{.rank = rank.value_or(0), .world_size = world_size.value_or(1)};
  if (rank && !world_size) return BadInput("the world size is missing: give --world-size or WORLD_SIZE");
  if (launch.world_size < 1) return BadInput("the world size must be at least 1, not ", launch.world_size);
  if (!rank && launch.world_size > 1) return BadInput("the rank is missing: give --rank or RANK");
  if (launch.rank < 0 || launch.rank >= launch.world_size) {
    return BadInput("rank ", launch.rank, " is outside a world of size ", launch.world_size);
  }

  const std::optional<std::string> host = Variable("MASTER_ADDR");
  const std::optional<std::string> port = Variable("MASTER_PORT");
  if (flags.coordinator) {
    launch.coordinator = *flags.coordinator;
  } else if (host && port) {
    launch.coordinator = JoinHostPort(*host, *port);
  } else if (launch.world_size > 1) {
    return BadInput(
        "the coordinator's address is missing: give --coordinator HOST:PORT, or MASTER_ADDR and MASTER_PORT");
  }
  SLUICE_RETURN_IF_ERROR(Address::Parse(launch.coordinator).status());
  return launch;
}

}  // namespace sluice
