#include "sluice/rpc/rendezvous.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/rpc/job_file.h"

namespace sluice {
namespace {

// Fills in from job.json whichever of the port and the token is missing.
absl::Status Complete(const std::filesystem::path& folder, Address& address, std::string& token) {
  SLUICE_ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(folder));
  if (token.empty()) token = file.token;
  if (token != file.token) return BadInput(JobFile::PathIn(folder).string(), " belongs to another job");
  if (address.port == 0) {
    SLUICE_ASSIGN_OR_RETURN(const Address written, Address::Parse(file.address));
    address.port = written.port;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> HostCoordinator(SessionOptions& options) {
  SLUICE_ASSIGN_OR_RETURN(Address address, Address::Parse(options.launch.coordinator));
  Address listen = address;
  SLUICE_ASSIGN_OR_RETURN(listen.host, ListenHost(address, options.interface));
  if (options.token.empty()) options.token = NewToken();
  SLUICE_ASSIGN_OR_RETURN(auto coordinator,
                          Coordinator::Start(listen, options.launch.world_size, options.token, options.timeouts));
  address.port = listen.port;
  // Rank 0's own name may resolve, for itself, to an address that it does not listen on.
  if (!options.interface.empty()) address.host = listen.host;
  options.launch.coordinator = address.ToString();
  if (!options.folder.empty()) SLUICE_RETURN_IF_ERROR(JobFile{address.ToString(), options.token}.Write(options.folder));
  return coordinator;
}

absl::Status ReachCoordinator(SessionOptions& options,
                              const std::function<absl::Status(const Address&, const std::string& token)>& attempt) {
  SLUICE_ASSIGN_OR_RETURN(const Address given, Address::Parse(options.launch.coordinator));
  const bool needs_file = given.port == 0 || options.token.empty();
  if (needs_file && options.folder.empty()) {
    return BadInput("a job without an output folder needs a port for its coordinator and a token in ", kTokenVariable);
  }
  const absl::Duration start = MonotonicNow();
  while (true) {
    Address address = given;
    std::string token = options.token;
    absl::Status status = needs_file ? Complete(options.folder, address, token) : absl::OkStatus();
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
          "rank ", options.launch.rank, " could not join the coordinator at ", address.ToString(), " within ",
          absl::FormatDuration(options.timeouts.rendezvous), ": ", status.message(),
          options.token.empty() ? "; ranks that do not share the output folder all need the same SLUICE_TOKEN" : ""));
    }
    absl::SleepFor(std::clamp(waited / 10, absl::Milliseconds(10), absl::Milliseconds(500)));
  }
}

}  // namespace sluice
