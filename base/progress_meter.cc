#include "sluice/base/progress_meter.h"

#include <unistd.h>

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sluice/base/clock.h"
#include "sluice/base/text.h"

namespace sluice {

ProgressMeter::ProgressMeter(std::string what, int64_t total)
    : what_(std::move(what)),
      terminal_(isatty(STDERR_FILENO) != 0),
      total_(total),
      next_(MonotonicNow() + absl::Seconds(terminal_ ? 0.5 : 5)) {}

ProgressMeter::~ProgressMeter() {
  if (shown_) Show(/*last=*/true);
}

void ProgressMeter::Set(int64_t done, int64_t total) {
  done_ = done;
  total_ = total;
  if (MonotonicNow() > next_) Show(/*last=*/false);
}

void ProgressMeter::Show(bool last) {
  shown_ = true;
  next_ = MonotonicNow() + absl::Seconds(terminal_ ? 0.2 : 15);
  const std::string whole =
      total_ > 0 ? absl::StrCat(" of ", FormatBytes(static_cast<double>(total_)), " (", 100 * done_ / total_, "%)")
                 : "";
  std::cerr << absl::StrCat(what_, ": ", FormatBytes(static_cast<double>(done_)), whole, terminal_ ? "\033[K" : "",
                            terminal_ && !last ? "\r" : "\n");
}

}  // namespace sluice
