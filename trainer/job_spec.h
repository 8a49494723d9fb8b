// A config that has been checked against its model, its data and the machine, with every default filled in.

#ifndef SLUICE_TRAINER_JOB_SPEC_H_
#define SLUICE_TRAINER_JOB_SPEC_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/data_source.h"
#include "sluice/engine/pipeline.h"
#include "sluice/trainer/job_task.h"

namespace sluice {

// Plain data, from which trainer/train.h puts a trainer together.
struct JobSpec {
  enum class Purpose : uint8_t {
    kTrain,
    // A driver sends the batches, so the config needs no data.
    kServe,
    // `sluice plan` may run on another machine, so it needs no weights and no data, and the device and the network are
    // not checked.
    kPlan,
  };

  bool fp32_residual() const {
    return config.train().has_fp32_residual() ? config.train().fp32_residual() : began_with_fp32_residual;
  }
  // Returns whether the held-out data is evaluated once `steps` steps are done.
  bool EvaluatesAfter(int64_t steps) const;

  // Every key is filled in, except train.threads, which each rank chooses.
  proto::Config config;
  Purpose purpose = Purpose::kTrain;
  JobTask task;
  DataSource data;
  // The evaluation data, which has no samples if the config asks for no evaluation.
  DataSource held_out;
  Mesh mesh;
  LayoutOptions layout;
  at::DeviceType device_type = at::kCPU;
  // The default of train.fp32_residual, which is true for a job that Sluice 0.1 began.
  bool began_with_fp32_residual = false;
  // The default of train.threads for a job that resumes on a changing number of ranks.
  std::optional<int> threads;
};

// Fills in train.device and train.precision, and checks the network's settings unless the purpose is kPlan.
absl::Status ResolveMachine(LoadedConfig& loaded, JobSpec::Purpose purpose, at::DeviceType& device_type);

// Refuses a parallel.tensor or parallel.expert that does not fit the model.
absl::Status CheckSharding(const LoadedConfig& loaded, const Model& model);

// Finds all the bad input that can be known before training, and writes nothing to the output folder. Without a
// `world_size`, the pipeline's depth comes from parallel.pipeline or parallel.split, or else from the number of GPUs.
absl::StatusOr<JobSpec> ResolveJob(LoadedConfig config, std::optional<int> world_size,
                                   JobSpec::Purpose purpose = JobSpec::Purpose::kTrain);

// The two halves of ResolveJob(). OpenJob() opens the model and the data, and LayOutJob() does what depends on the
// ranks.
absl::StatusOr<JobSpec> OpenJob(LoadedConfig& config, JobSpec::Purpose purpose);
absl::StatusOr<JobSpec> LayOutJob(JobSpec opened, LoadedConfig config, std::optional<int> world_size);

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_SPEC_H_
