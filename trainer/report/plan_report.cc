#include "sluice/trainer/report/plan_report.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "sluice/base/text.h"

namespace sluice {

std::string PlanHeading(const Layout& layout, const Schedule& schedule) {
  return absl::StrCat(layout.name, ": ", Count(schedule.ranks(), "rank"), ", ", Count(schedule.stages(), "stage"), ", ",
                      Count(schedule.microbatches, "microbatch"));
}

std::string DescribeStages(const Layout& layout, const Schedule& schedule, const Model& model, bool timed) {
  const std::vector<int> peaks = PeakOutstandingByStage(schedule);
  std::string text = "stage  rank  forward (ms)  outstanding  recompute  layers\n";
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const int first = layout.FirstLayer(stage);
    const int count = layout.split[stage];
    const int recomputed = layout.savings.recompute[stage].layers;
    absl::StrAppendFormat(&text, "%5d  %4d  %12s  %11d  %9s  %d: %s%s\n", stage, layout.RankOfStage(stage),
                          timed ? absl::StrFormat("%.2f", layout.costs.times.stages[stage].forward) : "-", peaks[stage],
                          recomputed == 0       ? "no"
                          : recomputed == count ? "yes"
                                                : absl::StrCat("first ", recomputed),
                          count, model.layers[first].name,
                          count == 1 ? "" : " to " + model.layers[first + count - 1].name);
  }
  return text;
}

}  // namespace sluice
