#include "sluice/trainer/job_spec.h"

#include <algorithm>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/batching.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

absl::Status CheckPartitions(const LoadedConfig& loaded, const Model& model) {
  const int ranks = loaded.values.parallel().tensor();
  if (ranks == 1) return absl::OkStatus();
  for (const Parameter& parameter : model.DeclaredParameters()) {
    const ParameterSpec& spec = parameter.spec;
    const absl::Status fits = spec.partition ? spec.partition->Check(spec.shape, ranks) : absl::OkStatus();
    if (!fits.ok())
      return loaded.Refuse("parallel.tensor", absl::StrCat("is too large for ", spec.name, ": ", fits.message()));
  }
  return absl::OkStatus();
}

absl::Status CheckExperts(const LoadedConfig& loaded, const Model& model) {
  const int ranks = loaded.values.parallel().expert();
  if (ranks <= 1) return absl::OkStatus();
  int fewest = INT32_MAX;
  for (const Parameter& parameter : model.DeclaredParameters()) {
    if (parameter.spec.expert) fewest = std::min(fewest, parameter.spec.expert->count);
  }
  if (fewest == INT32_MAX) return loaded.Refuse("parallel.expert", "is for a model with experts");
  if (fewest >= ranks) return absl::OkStatus();
  return loaded.Refuse("parallel.expert",
                       absl::StrCat("is ", ranks, ", but a layer has only ", Count(fewest, "expert")));
}

}  // namespace

absl::Status CheckSharding(const LoadedConfig& loaded, const Model& model) {
  SLUICE_RETURN_IF_ERROR(CatchExceptions([&] { return CheckPartitions(loaded, model); }));
  return CatchExceptions([&] { return CheckExperts(loaded, model); });
}

absl::Status ResolveMachine(LoadedConfig& loaded, JobSpec::Purpose purpose, at::DeviceType& device_type) {
  proto::Config& config = loaded.values;
  const absl::StatusOr<at::DeviceType> chosen = ChooseDeviceType(config.train().device());
  device_type = chosen.value_or(at::kCPU);
  config.mutable_train()->set_device(c10::DeviceTypeName(device_type, /*lower_case=*/true));
  config.mutable_train()->set_precision(ResolvePrecision(config.train().precision(), device_type));
  if (purpose == JobSpec::Purpose::kPlan) return absl::OkStatus();
  if (!chosen.ok()) return loaded.Refuse("train.device", chosen.status().message());
  if (const absl::Status tls = CheckTls(TlsFilesOf(config)); !tls.ok())
    return loaded.Refuse("network.tls_certificate", absl::StrCat("cannot be used: ", tls.message()));
  if (!config.network().has_interface()) return absl::OkStatus();
  const absl::Status found = InterfaceIp(config.network().interface()).status();
  return found.ok() ? found : loaded.Refuse("network.interface", absl::StrCat("cannot be used: ", found.message()));
}

absl::StatusOr<JobSpec> OpenJob(LoadedConfig& loaded, JobSpec::Purpose purpose) {
  using enum JobTask::Needs;
  JobSpec job{.purpose = purpose};
  SLUICE_RETURN_IF_ERROR(CheckSettings(loaded));
  if (purpose == JobSpec::Purpose::kServe && loaded.values.train().objective() == "dpo")
    return loaded.Refuse("train.objective", "cannot be dpo with --serve, where the driver chooses the loss");
  SLUICE_RETURN_IF_ERROR(ResolveMachine(loaded, purpose, job.device_type));
  SLUICE_ASSIGN_OR_RETURN(job.layout.custom_schedule, ReadScheduleFile(loaded));
  SLUICE_ASSIGN_OR_RETURN(job.task, JobTask::Open(loaded, purpose == JobSpec::Purpose::kTrain   ? kWeightsAndData
                                                          : purpose == JobSpec::Purpose::kServe ? kWeights
                                                                                                : kShapes));
  SLUICE_RETURN_IF_ERROR(CheckModel(job.task.model));
  return job;
}

absl::StatusOr<JobSpec> LayOutJob(JobSpec job, LoadedConfig loaded, std::optional<int> world_size) {
  const proto::Config& config = loaded.values;
  const Model& model = job.task.model;
  const std::optional<ScheduleFamily> file = job.layout.custom_schedule;
  if (config.parallel().has_expert() && !config.parallel().has_data())
    loaded.values.mutable_parallel()->set_data(config.parallel().expert());
  // A plan without data needs no number of steps.
  if (job.purpose == JobSpec::Purpose::kPlan && job.task.samples == 0)
    loaded.values.mutable_optimizer()->clear_lr_schedule();
  SLUICE_ASSIGN_OR_RETURN(job.data, ResolveBatches(loaded, job.task));
  const Dataset& held_out = job.task.data.held_out;
  job.held_out = {held_out,
                  {held_out.samples, job.data.sampler.batch_size, std::nullopt, held_out.samples},
                  job.data.microbatches,
                  job.data.packing,
                  job.data.gives_row_lengths};

  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(loaded, world_size, DeviceCount(job.device_type), file));
  SLUICE_RETURN_IF_ERROR(CheckSharding(loaded, model));
  job.layout = LayoutOptionsOf(config);
  job.layout.custom_schedule = file;
  const auto check = [&](int count) {
    return CheckLayoutOptions(job.layout, static_cast<int>(model.layers.size()), config.parallel().pipeline(), count);
  };
  if (const absl::Status fits = check(1); !fits.ok()) {
    return loaded.Refuse(file                                ? "schedule.file"
                         : config.parallel().split().empty() ? "parallel.pipeline"
                                                             : "parallel.split",
                         absl::StrCat("does not fit this job: ", fits.message(),
                                      !file && !config.model().has_name()
                                          ? " (the layers are the embedding, the head, and two for each block)"
                                          : ""));
  }
  if (const absl::Status fits = check(config.schedule().microbatches()); !fits.ok()) {
    return loaded.Refuse("schedule.microbatches", absl::StrCat("cannot be used: ", fits.message()));
  }
  job.config = config;
  return job;
}

absl::StatusOr<JobSpec> ResolveJob(LoadedConfig loaded, std::optional<int> world_size, JobSpec::Purpose purpose) {
  SLUICE_ASSIGN_OR_RETURN(JobSpec job, OpenJob(loaded, purpose));
  return LayOutJob(std::move(job), std::move(loaded), world_size);
}

bool JobSpec::EvaluatesAfter(int64_t steps) const {
  if (purpose != Purpose::kTrain || (held_out.dataset.samples == 0 && task.prompts == nullptr)) return false;
  if (steps == config.train().steps()) return true;
  if (config.eval().has_every()) return steps % config.eval().every() == 0;
  const Sampler& sampler = data.sampler;
  return sampler.Position(steps) / sampler.samples > sampler.Position(steps - 1) / sampler.samples;
}

}  // namespace sluice
