#include "sluice/cli/exit.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "sluice/base/text.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/stopped.h"

namespace sluice {

namespace {

const absl::Time kProcessStart = absl::Now();

}  // namespace

absl::Time JobStart() {
  const char* text = std::getenv(kStartVariable);
  int64_t given = 0;
  return text != nullptr && absl::SimpleAtoi(text, &given) ? absl::FromUnixMillis(given) : kProcessStart;
}

int Conclude(const absl::Status& status) {
  if (status.ok()) return EXIT_SUCCESS;
  const char* pipe = std::getenv(kReportPipeVariable);
  int fd = -1;
  const std::string report = PackResult(status);
  if (pipe == nullptr || !absl::SimpleAtoi(pipe, &fd) || write(fd, report.data(), report.size()) < 0) {
    std::cerr << absl::StrCat("sluice: ", Printable(status.message()), "\n");
  }
  if (IsStopped(status)) return kExitStopped;
  return absl::IsInvalidArgument(status) ? kExitBadInput : EXIT_FAILURE;
}

}  // namespace sluice
