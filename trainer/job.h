// A config, checked against its model, its data and the machine, with every default filled in.
#ifndef SLUICE_TRAINER_JOB_H_
#define SLUICE_TRAINER_JOB_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/sampler.h"
#include "sluice/engine/pipeline.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/rpc/session_options.h"
#include "sluice/trainer/job_task.h"

namespace sluice {

struct Job {
  enum class Purpose : uint8_t {
    kTrain,
    // For a driver, so there need be no data.
    kServe,
    // Perhaps on another machine, so the device and the network go unchecked.
    kPlan,
  };

  // Finds all the bad input that can be known before training, and writes nothing. Without a `world_size`, the pipeline
  // is as deep as parallel.pipeline or parallel.split says, or else takes the GPUs that are left, or else is 1.
  static absl::StatusOr<Job> Resolve(LoadedConfig config, std::optional<int> world_size,
                                     Purpose purpose = Purpose::kTrain);

  // Sets `started`, and `deadline` from train.time_limit or else Slurm's end time.
  void StartClock(absl::Time start);
  // Goes on after `step` steps, which took `position` samples.
  absl::Status ResumeAt(int64_t step, int64_t position);

  bool fp32_residual() const {
    return config.train().has_fp32_residual() ? config.train().fp32_residual() : began_with_fp32_residual;
  }
  int world_size() const { return mesh.world_size(); }
  SessionOptions MakeSessionOptions(const Launch& launch) const;
  // Collective. Gives this rank its cores and kernels, and returns what its pipeline is to be made with.
  absl::StatusOr<PipelineOptions> Prepare(Session& session) const;
  // Times the layers in this process alone, and returns what MakePlans() makes of that. Transfers count as free, and
  // tensor parallelism as dividing every layer evenly.
  absl::StatusOr<std::vector<Plan>> PlanAlone() const;

  // The microbatches of all replicas for `step`, from 0.
  absl::StatusOr<Batch> ReadWholeBatch(int64_t step) const;

  // This replica's share of those. A rank that needs no data reads none.
  absl::StatusOr<Batch> ReadBatch(const Pipeline& pipeline, int64_t step) const;

  // Whether the held-out loss is due after that many steps, and the collective call that works it out, with the
  // perplexity or the model's own metrics.
  bool EvaluatesAfter(int64_t steps) const;
  absl::StatusOr<std::map<std::string, double>> Evaluate(Pipeline& pipeline) const;

  // Only train.threads is left for each rank to fill in.
  proto::Config config;
  Purpose purpose = Purpose::kTrain;
  JobTask task;
  Sampler sampler;
  Mesh mesh;
  LayoutOptions layout;
  at::DeviceType device_type = at::kCPU;
  // Whether Sluice 0.1 began it, which is the default of train.fp32_residual.
  bool began_with_fp32_residual = false;
  // When it began, restarts included, and when it must have ended.
  absl::Time started;
  std::optional<absl::Time> deadline;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_H_
