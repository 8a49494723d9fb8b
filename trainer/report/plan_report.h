// Words a layout, for `sluice plan` and the Python package.

#ifndef SLUICE_TRAINER_REPORT_PLAN_REPORT_H_
#define SLUICE_TRAINER_REPORT_PLAN_REPORT_H_

#include <string>

#include "sluice/engine/planner/layout.h"
#include "sluice/nn/layer.h"

namespace sluice {

// What follows the text of DrawTimeline().
inline constexpr char kTimelineLegend[] =
    "\nF forward, B backward, I input gradient, W weight gradient, . idle\n"
    "2F0 is stage 2's forward pass of microbatch 0. A short action shows only its letter, repeated.\n";

// One line with the schedule's name and its numbers of ranks, stages and microbatches.
std::string PlanHeading(const Layout& layout, const Schedule& schedule);
// A table with a row for each stage. Unless `timed` is set, the times are in no unit and are left out.
std::string DescribeStages(const Layout& layout, const Schedule& schedule, const Model& model, bool timed = true);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_PLAN_REPORT_H_
