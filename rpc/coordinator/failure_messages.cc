#include "sluice/rpc/coordinator/failure_messages.h"

#include "absl/strings/str_cat.h"

namespace sluice {

std::string NameOf(const proto::Member& member) {
  return absl::StrCat("rank ", member.rank(), " (host ", member.host(), ")");
}

std::string DescribeActivity(const proto::Activity& activity) {
  std::string text = activity.step() > 0 ? absl::StrCat("at step ", activity.step()) : "before step 1";
  if (activity.description().empty()) return text;
  return absl::StrCat(text, activity.state() == proto::Activity::WORKING ? " during " : " waiting for ",
                      activity.description());
}

absl::Status Died(const proto::Member& member, const proto::Activity& last_seen) {
  return absl::AbortedError(absl::StrCat(NameOf(member), " died, last seen ", DescribeActivity(last_seen)));
}

absl::Status HeartbeatTimeoutError(const proto::Member& member, const proto::Activity& last_seen,
                                   absl::Duration timeout) {
  return absl::DeadlineExceededError(absl::StrCat(NameOf(member), " is frozen or cut off, last seen ",
                                                  DescribeActivity(last_seen), ": no heartbeat for ",
                                                  absl::FormatDuration(timeout)));
}

proto::Failure ToProto(const absl::Status& failure) {
  proto::Failure message;
  message.set_code(failure.raw_code());
  message.set_message(failure.message());
  return message;
}

absl::Status FromProto(const proto::Failure& failure) {
  return {failure.code() == 0 ? absl::StatusCode::kUnknown : static_cast<absl::StatusCode>(failure.code()),
          failure.message()};
}

}  // namespace sluice
