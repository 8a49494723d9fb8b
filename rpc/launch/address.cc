#include "sluice/rpc/launch/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <map>
#include <vector>

#include "absl/strings/numbers.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {

std::string JoinHostPort(std::string_view host, std::string_view port) {
  const bool bare_ipv6 = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return bare_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  Address address;
  if (colon == std::string_view::npos || colon == 0 || !absl::SimpleAtoi(text.substr(colon + 1), &address.port) ||
      address.port < 0 || address.port > 65535) {
    return BadInput("\"", text, "\" is not an address of the form HOST:PORT");
  }
  const bool bracketed = text.starts_with('[') && text[colon - 1] == ']';
  address.host = bracketed ? text.substr(1, colon - 2) : text.substr(0, colon);
  return address;
}

std::string Address::ToString() const { return JoinHostPort(host, absl::StrCat(port)); }

bool Address::IsLoopback() const { return host == "localhost" || host == "::1" || host.starts_with("127."); }

absl::StatusOr<std::string> InterfaceIp(const std::string& name) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return absl::InternalError("cannot list the network interfaces");
  std::map<std::string, std::string> ips;
  for (const int family : {AF_INET, AF_INET6}) {
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      std::array<char, NI_MAXHOST> ip;
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family &&
          getnameinfo(entry->ifa_addr, size, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
        ips.try_emplace(entry->ifa_name, ip.data());
      }
    }
  }
  freeifaddrs(list);
  if (ips.contains(name)) return ips[name];
  std::vector<std::string> names;
  names.reserve(ips.size());
  for (const auto& [known, ip] : ips) names.push_back(known);
  return BadInput("this host has no network interface \"", name, "\" with an address; ", Suggest(name, names));
}

std::string OwnHost() {
  std::string name = HostName();
  const addrinfo wanted = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(name.c_str(), nullptr, &wanted, &found) != 0) return name;
  std::array<char, NI_MAXHOST> ip;
  const int failed = getnameinfo(found->ai_addr, found->ai_addrlen, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST);
  freeaddrinfo(found);
  return failed != 0 || Address{ip.data()}.IsLoopback() ? name : ip.data();
}

absl::StatusOr<std::string> ListenHost(const Address& coordinator, const std::string& interface) {
  if (coordinator.IsLoopback()) return coordinator.host;
  // gRPC listens on both IPv4 and IPv6 for "::".
  return interface.empty() ? "::" : InterfaceIp(interface);
}

}  // namespace sluice
