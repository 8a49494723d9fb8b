// What rank 0 prints and writes to the output folder before the first step.

#ifndef SLUICE_TRAINER_REPORT_ANNOUNCEMENT_H_
#define SLUICE_TRAINER_REPORT_ANNOUNCEMENT_H_

#include "absl/status/status.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/resume.h"

namespace sluice {

// Prints what the job is about to do, sets an earlier run's results aside, and writes config.yaml and plan.json.
// `resume` is null for a new job.
absl::Status AnnounceJob(const JobSpec& job, const Pipeline& pipeline, const Resume* resume);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_ANNOUNCEMENT_H_
