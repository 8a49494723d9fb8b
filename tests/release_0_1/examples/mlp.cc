// Fits a curve with a pipelined MLP. Usage: mpirun -n 2 mlp [SCHEDULE], from a folder that the ranks share.

#include <iostream>

#include "sluice/sluice.h"
#include "torch/nn/modules/linear.h"

absl::Status Train(const std::string& schedule) {
  sluice::Model model;
  for (int i = 0; i < 4; ++i) {
    const auto make = [i] { return torch::nn::Linear(i == 0 ? 1 : 32, i == 3 ? 1 : 32); };
    model.layers.push_back(sluice::ModuleLayer("fc" + std::to_string(i), make));
    if (i < 3) model.layers.push_back(sluice::FunctionLayer("tanh" + std::to_string(i), at::tanh));
  }
  model.loss = sluice::MeanOverSamples([](const at::Tensor& y, const at::Tensor& t) { return at::mse_loss(y, t); });

  SLUICE_ASSIGN_OR_RETURN(const auto session, sluice::JoinJob());
  SLUICE_RETURN_IF_ERROR(sluice::TakeCores(*session, at::kCPU, /*threads=*/1));
  const sluice::PipelineOptions options{.layout = {.schedule = schedule}, .optimizer = {.lr = 0.01}};
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, sluice::Pipeline::Create(*session, model, options));

  const at::Tensor x = at::linspace(-3, 3, 50).unsqueeze(1);
  SLUICE_ASSIGN_OR_RETURN(const sluice::Batch batch, sluice::SplitBatch(x, x.sin(), /*microbatches=*/4));
  for (int step = 1; step <= 100; ++step) {
    SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
    SLUICE_ASSIGN_OR_RETURN(const sluice::StepResult result, pipeline->Step());
    if (session->rank() == 0 && step % 20 == 0) std::cout << "step " << step << " loss " << result.loss << "\n";
  }
  SLUICE_RETURN_IF_ERROR(sluice::ExportWeights(*pipeline, "mlp.safetensors"));
  return session->Leave();
}

int main(int argc, char** argv) {
  const absl::Status status = Train(argc > 1 ? argv[1] : "auto");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
