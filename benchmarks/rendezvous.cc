// Brings many workers, as threads that each have their own connection, through a real coordinator, and holds them.
// Usage: rendezvous [WORKERS [SECONDS]]

#include <algorithm>
#include <iostream>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/config/config.h"
#include "sluice/rpc/session.h"

namespace sluice {
namespace {

absl::Status Measure(int workers, absl::Duration held, const std::string& folder) {
  const absl::Duration start = MonotonicNow();
  std::vector<absl::Duration> joined(workers);
  std::vector<absl::Status> outcomes(workers);
  const auto work = [&](int rank) {
    SLUICE_ASSIGN_OR_RETURN(const auto session,
                            Session::Join({.launch = {rank, workers}, .folder = folder, .facts = ListSettings({})}));
    joined[rank] = MonotonicNow() - start;
    absl::SleepFor(held);
    return session->Leave();
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(workers);
    for (int rank = 0; rank < workers; ++rank) threads.emplace_back([&, rank] { outcomes[rank] = work(rank); });
  }
  for (const absl::Status& outcome : outcomes) SLUICE_RETURN_IF_ERROR(outcome);
  std::cout << absl::StrFormat("%d workers joined in %.1f s, and were held for %s with no false alarm.\n", workers,
                               absl::ToDoubleSeconds(std::ranges::max(joined)), absl::FormatDuration(held));
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  int workers = 1024;
  int seconds = 60;
  if ((argc > 1 && !absl::SimpleAtoi(argv[1], &workers)) || (argc > 2 && !absl::SimpleAtoi(argv[2], &seconds)) ||
      workers < 1) {
    std::cerr << "usage: rendezvous [WORKERS [SECONDS]]\n";
    return 2;
  }
  const absl::Status status = sluice::InScratchFolder(
      [&](const std::string& folder) { return sluice::Measure(workers, absl::Seconds(seconds), folder); });
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
