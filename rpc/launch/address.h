// Network addresses.
#ifndef SLUICE_RPC_LAUNCH_ADDRESS_H_
#define SLUICE_RPC_LAUNCH_ADDRESS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

// Returns "HOST:PORT", with brackets around an IPv6 host.
std::string JoinHostPort(std::string_view host, std::string_view port);

struct Address {
  // Parses HOST:PORT or [IPV6]:PORT. Returns kInvalidArgument for anything else.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;
  // Whether the host is a loopback address, judged by its text alone. Names are not resolved, since a host's own name
  // may resolve to loopback for itself but not for its peers.
  bool IsLoopback() const;

  std::string host;
  int port = 0;
};

// The IP address of a network interface such as "eth0", IPv4 if it has one.
absl::StatusOr<std::string> InterfaceIp(const std::string& name);

// How other hosts can reach this one: by the IP address of its name, which they may not be able to resolve, or by the
// name if that leads here only to loopback.
std::string OwnHost();

// Returns the host that a rank's servers bind to: loopback if the coordinator is on loopback, else the IP address of
// `interface`, or all interfaces if `interface` is empty.
absl::StatusOr<std::string> ListenHost(const Address& coordinator, const std::string& interface);

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_ADDRESS_H_
