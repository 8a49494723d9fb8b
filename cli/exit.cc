#include "sluice/cli/exit.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace sluice {

int Conclude(const absl::Status& status) {
  if (status.ok()) return EXIT_SUCCESS;
  const char* pipe = std::getenv(kReportPipeVariable);
  int fd = -1;
  if (pipe == nullptr || !absl::SimpleAtoi(pipe, &fd) ||
      write(fd, status.message().data(), status.message().size()) < 0) {
    std::cerr << absl::StrCat("sluice: ", status.message(), "\n");
  }
  return absl::IsInvalidArgument(status) ? kExitBadInput : EXIT_FAILURE;
}

}  // namespace sluice
