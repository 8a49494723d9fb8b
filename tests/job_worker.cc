#include "sluice/tests/job_worker.h"

#include "sluice/base/status.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/cli/exit.h"

namespace sluice {

int RunJobWorker(std::span<char*> arguments, const std::function<absl::Status(Job&, Session&)>& body) {
  return Conclude([&] {
    SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch());
    SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config,
                            LoadConfig(arguments[0], {arguments.begin() + 1, arguments.end()}));
    SLUICE_ASSIGN_OR_RETURN(Job job, Job::Resolve(config, launch.world_size));
    SLUICE_RETURN_IF_ERROR(CreateFolder(job.config.output()));
    SLUICE_ASSIGN_OR_RETURN(const auto session, Session::Join(job.MakeSessionOptions(launch)));
    return body(job, *session);
  }());
}

absl::Status WriteGradients(const Job& job, Session& session) {
  SLUICE_ASSIGN_OR_RETURN(const PipelineOptions options, job.Prepare(session));
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(session, job.task.model, options));
  SLUICE_ASSIGN_OR_RETURN(const Batch batch, job.ReadBatch(*pipeline, 0));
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
