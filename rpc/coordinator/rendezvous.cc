#include "sluice/rpc/coordinator/rendezvous.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {
namespace {

// Returns the coordinator's address as the launcher gave it, or an empty host and port 0 if the launcher gave none.
absl::StatusOr<Address> GivenAddress(const Launch& launch) {
  return launch.coordinator.empty() ? Address() : Address::Parse(launch.coordinator);
}

// Completes `address` from the address that rank 0 published. If an interface is set and no port was given, the
// published host wins, since the given host name may resolve to a network that rank 0 does not listen on.
void Adopt(const Address& published, const std::string& interface, Address& address) {
  if (address.host.empty() || (address.port == 0 && !interface.empty())) address.host = published.host;
  if (address.port == 0) address.port = published.port;
}

absl::Status ReadBoard(const SessionOptions& options, Address& address) {
  SLUICE_ASSIGN_OR_RETURN(const std::string notice, options.board->Read());
  SLUICE_ASSIGN_OR_RETURN(const Address posted, Address::Parse(notice));
  Adopt(posted, options.interface, address);
  return absl::OkStatus();
}

// Fills in from job.json whichever of the host, the port and the token is missing.
absl::Status ReadJobFile(const SessionOptions& options, Address& address, std::string& token) {
  const std::filesystem::path& folder = options.folder;
  SLUICE_ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(folder));
  if (token.empty()) token = file.token;
  if (token != file.token) return BadInput(JobFile::PathIn(folder).string(), " belongs to another job");
  SLUICE_ASSIGN_OR_RETURN(const Address written, Address::Parse(file.address));
  Adopt(written, options.interface, address);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> HostCoordinator(SessionOptions& options) {
  SLUICE_ASSIGN_OR_RETURN(Address address, GivenAddress(options.launch));
  if (address.host.empty()) address.host = HostName();
  Address listen = address;
  // With a fixed port, the other ranks connect to the host that they were given, on whichever network. So the interface
  // is ignored.
  const std::string interface = address.port == 0 ? options.interface : "";
  SLUICE_ASSIGN_OR_RETURN(listen.host, ListenHost(address, interface));
  if (options.token.empty()) options.token = NewToken();
  SLUICE_ASSIGN_OR_RETURN(auto coordinator, Coordinator::Start(listen, options));
  address.port = listen.port;
  // Rank 0's own name may resolve, for itself, to an address that it does not listen on.
  if (!interface.empty()) address.host = listen.host;
  options.launch.coordinator = address.ToString();
  if (!options.folder.empty())
    SLUICE_RETURN_IF_ERROR(JobFile{address.ToString(), options.token, options.tls}.Write(options.folder));
  // Post after writing job.json, so that a rank that reads the address also finds the token in the file.
  if (options.board != nullptr) SLUICE_RETURN_IF_ERROR(options.board->Post(address.ToString()));
  return coordinator;
}

absl::Status ReachCoordinator(SessionOptions& options,
                              const std::function<absl::Status(const Address&, const std::string& token)>& attempt) {
  SLUICE_ASSIGN_OR_RETURN(const Address given, GivenAddress(options.launch));
  const bool needs_board = given.port == 0 && options.board != nullptr;
  const bool needs_file = (given.port == 0 && !needs_board) || options.token.empty();
  if (needs_file && options.folder.empty()) {
    return BadInput("a job without an output folder needs a port for its coordinator and a token in ", kTokenVariable);
  }
  const absl::Duration start = MonotonicNow();
  while (true) {
    if (options.superseded && options.superseded()) return Superseded();
    Address address = given;
    std::string token = options.token;
    absl::Status status = needs_board ? ReadBoard(options, address) : absl::OkStatus();
    if (status.ok() && needs_file) status = ReadJobFile(options, address, token);
    if (status.ok()) status = attempt(address, token);
    if (status.ok()) {
      options.launch.coordinator = address.ToString();
      options.token = token;
      return status;
    }
    if (absl::IsUnauthenticated(status) && !needs_file) {
      return BadInput("the coordinator at ", address.ToString(), " refused this rank's ", kTokenVariable);
    }
    const absl::Duration waited = MonotonicNow() - start;
    if (waited > options.timeouts.rendezvous) {
      return absl::DeadlineExceededError(absl::StrCat(
          "rank ", options.launch.rank, " could not join rank 0", address.port == 0 ? "" : " at " + address.ToString(),
          " within ", absl::FormatDuration(options.timeouts.rendezvous), ": ", status.message(),
          needs_file
              ? "; ranks that do not share the output folder need the coordinator's port and the same SLUICE_TOKEN"
              : ""));
    }
    absl::SleepFor(std::clamp(waited / 10, absl::Milliseconds(10), absl::Milliseconds(500)));
  }
}

}  // namespace sluice
