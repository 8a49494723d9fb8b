#include "sluice/rpc/coordinator/job_status.h"

#include <chrono>

#include "sluice/base/status.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"

namespace sluice {

namespace {

using Stub = proto::Coordinator::Stub;

template <typename Reply>
absl::StatusOr<Reply> Ask(const JobFile& job,
                          grpc::Status (Stub::*method)(grpc::ClientContext*, const proto::Empty&, Reply*)) {
  SLUICE_RETURN_IF_ERROR(CheckTls(job.tls));
  SLUICE_RETURN_IF_ERROR(CheckTokenText(job.token));
  SLUICE_ASSIGN_OR_RETURN(const Address address, Address::Parse(job.address));
  grpc::ClientContext context;
  AttachToken(context, job.token);
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(5));
  Reply reply;
  const grpc::Status status = (Stub(Dial(address, job.tls)).*method)(&context, {}, &reply);
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED)
    return BadInput("the job at ", job.address, " refused the token");
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED)
    return absl::DeadlineExceededError(
        absl::StrCat("no job answers at ", job.address, ": it may be frozen or cut off"));
  if (!status.ok())
    return absl::UnavailableError(absl::StrCat("no job answers at ", job.address, ": ", status.error_message()));
  return reply;
}

}  // namespace

absl::Status RequestJobStop(const JobFile& job) { return Ask(job, &Stub::Stop).status(); }

absl::StatusOr<std::vector<RankStatus>> FetchJobStatus(const JobFile& job) {
  Generation unused;
  return FetchJobStatus(job, unused);
}

absl::StatusOr<std::vector<RankStatus>> FetchJobStatus(const JobFile& job, Generation& generation) {
  SLUICE_ASSIGN_OR_RETURN(const proto::JobStatus reply, Ask(job, &Stub::Status));
  std::vector<RankStatus> ranks;
  for (const proto::JobStatus::Rank& rank : reply.ranks()) {
    const proto::Activity& activity = rank.activity();
    ranks.push_back({rank.member().host(), rank.member().pid(),
                     rank.has_member() ? std::optional(activity.state()) : std::nullopt, activity.step(),
                     activity.description(), activity.outstanding(), absl::Seconds(rank.unchanged_seconds())});
    const auto& slow = reply.ranks(0).activity().slow_ranks();
    if (const auto found = slow.find(static_cast<int>(ranks.size()) - 1); found != slow.end())
      ranks.back().slowdown = found->second;
  }
  generation = Generation::Parse(reply.generation()).value_or(Generation());
  return ranks;
}

}  // namespace sluice
