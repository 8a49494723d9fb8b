#include "sluice/cli/verify.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/cli/run.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/cli/worker.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/trainer/engine_options.h"

namespace sluice {
namespace {

absl::StatusOr<VerifyReport> Check(const JobSpec& job, Session& session, double tolerance) {
  SLUICE_ASSIGN_OR_RETURN(const PipelineOptions options, PrepareRank(job, session));
  SLUICE_ASSIGN_OR_RETURN(const Batch batch, job.data.ReadGlobalBatch(0));
  return Verify(session, job.task.model, options, batch, tolerance);
}

absl::Status RunRank(LoadedConfig config, const VerifyFlags& flags, const Launch& launch) {
  SLUICE_ASSIGN_OR_RETURN(JobSpec job, ResolveJob(config, launch.world_size));
  if (!job.config.model().has_name() && (job.mesh.size(Axis::kTensor) > 1 || job.device_type != at::kCPU)) {
    config.values.mutable_model()->set_dropout(0);
    if (config.values.lora().has_rank()) config.values.mutable_lora()->set_dropout(0);
    SLUICE_ASSIGN_OR_RETURN(job, ResolveJob(config, launch.world_size));
    if (launch.rank == 0)
      std::cout << "Any dropout is off for this check, because the one-process reference would draw different masks.\n";
  }
  if (job.config.train().precision() != "fp32" && launch.rank == 0)
    std::cout << "The check runs in fp32, so that rounding cannot hide a fault.\n";
  if (job.config.train().precision() != "fp32" && job.task.foreign) {
    // Such a model is built for one precision.
    config.values.mutable_train()->set_precision("fp32");
    SLUICE_ASSIGN_OR_RETURN(job, ResolveJob(config, launch.world_size));
  }
  const std::string folder = flags.folder.empty() ? job.config.output() + "/verify" : flags.folder;
  return AsRank(job, launch, folder, [&](Session& session) {
    const absl::StatusOr<VerifyReport> report = Check(job, session, flags.tolerance);
    if (!report.ok()) return session.Fail(report.status());
    if (launch.rank == 0) std::cout << report->ToString() << std::flush;
    SLUICE_RETURN_IF_ERROR(session.Leave());
    if (report->ok()) return absl::OkStatus();
    const auto wrong = std::ranges::find_if_not(report->gradients, &VerifyReport::Row::ok);
    return absl::AbortedError(
        absl::StrCat(wrong == report->gradients.end() ? "the loss" : "the gradient of " + wrong->name,
                     " does not match plain autograd's"));
  });
}

}  // namespace

absl::Status VerifyJob(const std::string& config_file, const std::vector<std::string>& overrides,
                       const VerifyFlags& flags, const LaunchFlags& launch_flags) {
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch(launch_flags));
  if (launch.world_size == 1 && flags.folder.empty()) {
    return InScratchFolder([&](const std::string& folder) {
      return RunLocally({"verify", "--folder=" + folder, absl::StrFormat("--tolerance=%.17g", flags.tolerance)},
                        config_file, overrides, JobSpec::Purpose::kTrain);
    });
  }
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadConfig(config_file, overrides));
  return RunRank(std::move(config), flags, launch);
}

}  // namespace sluice
