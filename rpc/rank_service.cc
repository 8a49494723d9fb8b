#include "sluice/rpc/rank_service.h"

#include <string>

#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<std::unique_ptr<grpc::Server>> ServeOnEveryRank(Session& session, grpc::Service& service,
                                                               std::vector<Address>& addresses) {
  const SessionOptions& options = session.options();
  SLUICE_ASSIGN_OR_RETURN(Address own, Address::Parse(options.launch.coordinator));
  SLUICE_ASSIGN_OR_RETURN(own.host, ListenHost(own, options.interface));
  own.port = 0;
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<grpc::Server> server, Serve({&service}, options.token, options.tls, own));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> texts, session.AllGather(own.ToString()));
  addresses.resize(texts.size());
  for (size_t peer = 0; peer < texts.size(); ++peer) {
    SLUICE_ASSIGN_OR_RETURN(addresses[peer], Address::Parse(texts[peer]));
    if (options.interface.empty()) addresses[peer].host = session.members()[peer].ip;
  }
  return server;
}

}  // namespace sluice
