// Network addresses.
#ifndef SLUICE_RPC_LAUNCH_ADDRESS_H_
#define SLUICE_RPC_LAUNCH_ADDRESS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

// Brackets an IPv6 host.
std::string JoinHostPort(std::string_view host, std::string_view port);

struct Address {
  // From HOST:PORT or [IPV6]:PORT.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;
  // Judged by the text alone: a host's own name may resolve to loopback for itself and not for its peers.
  bool IsLoopback() const;

  std::string host;
  int port = 0;
};

// The IP address of a network interface such as "eth0", IPv4 if it has one.
absl::StatusOr<std::string> InterfaceIp(const std::string& name);

// The host that a rank's servers bind: loopback if the coordinator is there, else the named interface, else all.
absl::StatusOr<std::string> ListenHost(const Address& coordinator, const std::string& interface);

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_ADDRESS_H_
