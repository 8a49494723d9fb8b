// One rank of a Python job: its settings, its session and, once started, its pipeline.

#ifndef SLUICE_PYTHON_NATIVE_JOB_H_
#define SLUICE_PYTHON_NATIVE_JOB_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/health.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/snapshots.h"
#include "sluice/python/native/call_watch.h"
#include "sluice/python/native/calls.h"
#include "sluice/trainer/job_spec.h"

namespace sluice::python {

// Checks `settings`, which are keys of a config as the command line takes them, and fills in their defaults.
absl::StatusOr<JobSpec> ResolveScriptSettings(const std::vector<std::string>& settings, std::optional<int> world_size);

class Job {
 public:
  // Joins the job. `device_type`, unless it is empty, replaces train.device.
  Job(const std::vector<std::string>& settings, const Launch& launch, const std::string& folder,
      const std::string& device_type);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  const JobSpec& spec() const { return spec_; }
  Session& session() const { return *session_; }
  at::Device device() const { return options_.device; }
  const Model& model() const { return model_; }
  Pipeline& pipeline() const { return *pipeline_; }

  // Runs `body` as Unlocked() does. With `interruptible`, Ctrl-C meanwhile fails the job.
  template <typename Body>
  auto Run(const Body& body) const {
    const CallWatch::Scope scope(*watch_, interruptible);
    return Unlocked(body);
  }

  // Sets the threads, which must be on the thread that will train.
  void TakeDevice();
  // Builds the pipeline of a `Program`. `optimizer` is a `TorchOptimizer`, or None for the built-in one.
  // `recompute` turns on schedule.recompute.
  void Start(const py::object& program, const Value& sample, int microbatches, const py::object& optimizer,
             bool recompute);

  // Collective. Returns the names of the parameters that any rank's backward pass has reached since ForgetReached().
  // Also returns the `rate` of the first rank on which that is not NaN.
  absl::StatusOr<std::pair<std::vector<std::string>, double>> Reached(double rate) const;
  void ForgetReached();

  // Frees the pipeline and the session. Unless the session has been left, that fails the job.
  void Destroy();

  bool interruptible = true;
  // Set once the script has asked for them.
  std::unique_ptr<Snapshots> snapshots;
  std::optional<Health> health;

 private:
  absl::Status Unify() const;

  JobSpec spec_;
  PipelineOptions options_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<CallWatch> watch_;
  Model model_;
  std::unique_ptr<Pipeline> pipeline_;
  // For each entry of the parameter table, the sum of its local gradients' versions at ForgetReached().
  std::vector<int64_t> versions_;
};

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_JOB_H_
