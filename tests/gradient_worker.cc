// Usage: gradient_worker CONFIG [OVERRIDE...], once for each rank, with the variables that `sluice worker` takes.
// Runs the job's first batch and writes its gradients to gradients.safetensors in the output folder.
#include "sluice/base/status.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/cli/exit.h"
#include "sluice/trainer/job.h"

namespace sluice {
namespace {

absl::Status Run(const std::vector<std::string>& arguments) {
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch());
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config,
                          LoadConfig(arguments.at(0), {arguments.begin() + 1, arguments.end()}));
  SLUICE_ASSIGN_OR_RETURN(const Job job, Job::Resolve(config, launch.world_size));
  SLUICE_RETURN_IF_ERROR(CreateFolder(job.config.output()));
  SLUICE_ASSIGN_OR_RETURN(const auto session, Session::Join(job.MakeSessionOptions(launch)));
  SLUICE_ASSIGN_OR_RETURN(const PipelineOptions options, job.Prepare(*session));
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(*session, job.task.model, options));
  SLUICE_ASSIGN_OR_RETURN(const Batch batch, job.ReadBatch(*pipeline, 0));
  SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
  std::vector<TensorInfo> tensors;
  std::map<std::string, at::Tensor> gradients;
  for (const ParameterInfo& info : pipeline->parameters().entries()) {
    tensors.push_back({info.name, info.dtype, info.shape});
    SLUICE_ASSIGN_OR_RETURN(gradients[info.name], pipeline->FetchGradient(info.name));
  }
  if (launch.rank == 0) {
    SLUICE_RETURN_IF_ERROR(WriteSafetensors(job.config.output() + "/gradients.safetensors", tensors,
                                            [&](const TensorInfo& info) { return gradients[info.name]; }));
  }
  return session->Leave();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) { return sluice::Conclude(sluice::Run({argv + 1, argv + argc})); }
