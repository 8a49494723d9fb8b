#include "sluice/comm/collectives/trials.h"

#include <algorithm>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "c10/core/DeviceGuard.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr absl::Duration kTrialTime = absl::Milliseconds(250);

struct Trial {
  // One call's operations on this rank.
  std::vector<Collective> steps;
  at::Tensor output;
  at::Tensor expected;
};

// Test data: small integers, whose sums are exact in any order, and which differ from rank to rank and along the
// tensor.
class Patterns {
 public:
  Patterns(const Group& group, int64_t length)
      : ranks_(group.size()),
        ramp_(at::arange(length, at::device(group.device()).dtype(at::kLong)).remainder(251).to(at::kFloat)) {}

  at::Tensor Of(int rank) const { return ramp_.add(rank); }
  at::Tensor Sum() const { return ramp_.mul(ranks_).add(int64_t{ranks_} * (ranks_ - 1) / 2); }
  at::Tensor Part(const at::Tensor& whole, int rank) const { return whole.tensor_split(ranks_)[rank]; }

 private:
  const int ranks_;
  const at::Tensor ramp_;
};

Trial MakeTrial(const Group& group, const std::string& operation, const Patterns& patterns, std::pair<int, int> ends) {
  const int rank = group.rank();
  const int last = group.size() - 1;
  const at::Tensor own = patterns.Of(rank);
  const at::Tensor output = own.clone();
  if (operation == "transfer") {
    const auto [near, far] = ends;
    if (rank == near) return {{Send(own, far), Receive(output, far)}, output, patterns.Of(far)};
    if (rank == far) return {{Receive(output, near), Send(own, near)}, output, patterns.Of(near)};
    return {};
  }
  if (operation == "broadcast")
    return rank == 0 ? Trial{{Broadcast(own, 0)}} : Trial{{Broadcast(output, 0)}, output, patterns.Of(0)};
  if (operation == "all-reduce") return {{AllReduce(own, output)}, output, patterns.Sum()};
  if (operation == "reduce-scatter") {
    const at::Tensor part = patterns.Part(output, rank);
    return {{ReduceScatter({own}, part)}, part, patterns.Part(patterns.Sum(), rank)};
  }
  const bool gathers = operation == "all-gather";
  std::vector<at::Tensor> parts(group.size());
  for (int peer = 0; peer <= last; ++peer)
    parts[peer] = patterns.Part(patterns.Of(peer), gathers ? peer : rank).clone();
  return {{gathers ? AllGather(parts[rank], {output}) : AllToAll({own}, {output})}, output, at::cat(parts)};
}

// Runs the trial `calls` times, checks its output, and returns the time that the calls took.
absl::StatusOr<absl::Duration> Repeat(Group& group, const Trial& trial, int64_t calls) {
  if (trial.output.defined()) trial.output.fill_(-1);
  SLUICE_RETURN_IF_ERROR(group.Run(Barrier()));
  const absl::Duration start = MonotonicNow();
  for (int64_t call = 0; call < calls; ++call) {
    for (const Collective& step : trial.steps) SLUICE_RETURN_IF_ERROR(group.Run(step));
  }
  SLUICE_RETURN_IF_ERROR(group.Run(Barrier()));
  const absl::Duration time = MonotonicNow() - start;
  if (!trial.output.defined() || trial.output.equal(trial.expected)) return time;
  return absl::DataLossError(absl::StrCat(trial.output.ne(trial.expected).sum().item<int64_t>(), " of ",
                                          trial.output.numel(), " values are wrong"));
}

}  // namespace

std::vector<std::string> TrialOperations() {
  return {"transfer", "broadcast", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"};
}

absl::StatusOr<CommProfile::Row> BenchmarkCollective(Group& group, const std::string& operation, int64_t bytes,
                                                     std::optional<std::pair<int, int>> ends) {
  return CatchExceptions([&]() -> absl::StatusOr<CommProfile::Row> {
    const c10::DeviceGuard on(group.device());
    const int64_t length = std::max<int64_t>(1, bytes / 4 / group.size()) * group.size();
    const Patterns patterns(group, length);
    const Trial trial = MakeTrial(group, operation, patterns, ends.value_or(std::pair(0, group.size() - 1)));
    // The first call sets up connections. The next few estimate how many calls fit in kTrialTime.
    SLUICE_RETURN_IF_ERROR(Repeat(group, trial, 1).status());
    const int64_t few = std::clamp<int64_t>((int64_t{4} << 20) / bytes, 1, 100);
    SLUICE_ASSIGN_OR_RETURN(const absl::Duration sample, Repeat(group, trial, few));
    SLUICE_ASSIGN_OR_RETURN(const Value calls,
                            BroadcastValue(group.communicator(), "the number of calls",
                                           std::clamp<int64_t>(kTrialTime * few / sample, 5, 100'000)));
    SLUICE_ASSIGN_OR_RETURN(const absl::Duration time, Repeat(group, trial, calls.toInt()));
    const bool transfer = operation == "transfer";
    return CommProfile::Row{ends ? absl::StrCat(operation, " ", ends->first, "-", ends->second) : operation,
                            DescribeTensors(patterns.Of(0)),
                            transfer ? 2 : group.size(),
                            calls.toInt() * (transfer ? 2 : 1),
                            time,
                            4 * length};
  });
}

}  // namespace sluice
