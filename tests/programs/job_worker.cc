#include "sluice/tests/programs/job_worker.h"

#include "sluice/base/status.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/cli/exit.h"
#include "sluice/trainer/engine_options.h"

namespace sluice {

int RunJobWorker(std::span<char*> arguments, const std::function<absl::Status(JobSpec&, Session&)>& body) {
  return Conclude([&] {
    SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch());
    SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config,
                            LoadConfig(arguments[0], {arguments.begin() + 1, arguments.end()}));
    SLUICE_ASSIGN_OR_RETURN(JobSpec job, ResolveJob(config, launch.world_size));
    SLUICE_RETURN_IF_ERROR(CreateFolder(job.config.output()));
    SLUICE_ASSIGN_OR_RETURN(const auto session, Session::Join(SessionOptionsOf(job, launch)));
    return body(job, *session);
  }());
}

absl::Status WriteGradients(const JobSpec& job, Session& session) {
  SLUICE_ASSIGN_OR_RETURN(const PipelineOptions options, PrepareRank(job, session));
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(session, job.task.model, options));
  SLUICE_ASSIGN_OR_RETURN(const Batch batch, job.data.ReadReplicaBatch(0, *pipeline));
  SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
  std::vector<TensorInfo> tensors;
  std::map<std::string, at::Tensor> gradients;
  for (const ParameterInfo& info : pipeline->parameters().entries()) {
    if (!info.trainable) continue;
    tensors.push_back({info.name, info.dtype, info.shape});
    SLUICE_ASSIGN_OR_RETURN(gradients[info.name], pipeline->FetchGradient(info.name));
  }
  if (session.rank() == 0) {
    SLUICE_RETURN_IF_ERROR(WriteSafetensors(job.config.output() + "/gradients.safetensors", tensors,
                                            [&](const TensorInfo& info) { return gradients[info.name]; }));
  }
  return session.Leave();
}

}  // namespace sluice
