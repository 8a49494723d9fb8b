#include "sluice/trainer/job_spec.h"

#include "sluice/base/status.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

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

}  // namespace

absl::StatusOr<JobSpec> ResolveJob(LoadedConfig loaded, std::optional<int> world_size, JobSpec::Purpose purpose) {
  JobSpec job{.purpose = purpose};
  const proto::Config& config = loaded.values;
  SLUICE_RETURN_IF_ERROR(CheckSettings(loaded));
  SLUICE_RETURN_IF_ERROR(ResolveMachine(loaded, purpose, job.device_type));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<ScheduleFamily> file, ReadScheduleFile(loaded));
  SLUICE_ASSIGN_OR_RETURN(job.task, JobTask::Open(loaded, /*needs_data=*/purpose != JobSpec::Purpose::kServe));
  const Model& model = job.task.model;
  SLUICE_RETURN_IF_ERROR(CheckModel(model));

  SLUICE_ASSIGN_OR_RETURN(Sampler sampler, ResolveSizes(loaded, job.task.samples));
  sampler.mix = job.task.data.mix;
  const int64_t microbatches = int64_t{config.schedule().microbatches()} * config.parallel().data();
  const Dataset& held_out = job.task.data.held_out;
  job.data = {job.task.data.training, sampler, microbatches};
  job.held_out = {held_out, {held_out.samples, sampler.batch_size, std::nullopt, held_out.samples}, microbatches};

  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(loaded, world_size, DeviceCount(job.device_type), file));
  SLUICE_RETURN_IF_ERROR(CatchExceptions([&] { return CheckPartitions(loaded, model); }));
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

bool JobSpec::EvaluatesAfter(int64_t steps) const {
  if (purpose != Purpose::kTrain || held_out.dataset.samples == 0) return false;
  if (steps == config.train().steps()) return true;
  if (config.eval().has_every()) return steps % config.eval().every() == 0;
  const Sampler& sampler = data.sampler;
  return sampler.Position(steps) / sampler.samples > sampler.Position(steps - 1) / sampler.samples;
}

}  // namespace sluice
