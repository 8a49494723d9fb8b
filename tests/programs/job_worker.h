// One rank of a config's job, with the variables that `sluice worker` takes.

#ifndef SLUICE_TESTS_PROGRAMS_JOB_WORKER_H_
#define SLUICE_TESTS_PROGRAMS_JOB_WORKER_H_

#include <functional>
#include <span>

#include "absl/status/status.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Joins the job of the arguments CONFIG [OVERRIDE...], runs `body`, and returns the exit code.
int RunJobWorker(std::span<char*> arguments, const std::function<absl::Status(JobSpec& job, Session& session)>& body);

// Runs the job's first batch, and writes its gradients to gradients.safetensors in the output folder.
absl::Status WriteGradients(const JobSpec& job, Session& session);

}  // namespace sluice

#endif  // SLUICE_TESTS_PROGRAMS_JOB_WORKER_H_
