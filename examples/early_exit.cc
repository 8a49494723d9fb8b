// Trains a residual MLP with a second loss in the middle of the model, so that its first half can predict alone.
// The model builds each stage as one loop over its blocks. Usage: mpirun -n 2 early_exit [SCHEDULE]
#include <iostream>
#include <string>
#include <vector>

#include "ATen/ops/linspace.h"
#include "sluice/sluice.h"

constexpr int kBlocks = 6;
constexpr int kExitBlock = 2;
constexpr int kWidth = 16;

struct Block {
  int index;
  const sluice::Parameter& weight;
  const sluice::Parameter& bias;
};

// The prediction is the mean of the hidden state.
at::Tensor SquaredError(const at::Tensor& hidden, const sluice::Value& target) {
  return hidden.mean(1).sub(target.toTensor()).square().sum();
}

sluice::Layer BuildStage(std::span<sluice::LayerBuilder> layers) {
  std::vector<Block> blocks;
  for (sluice::LayerBuilder& layer : layers) {
    const std::string name = "block" + std::to_string(layer.layer());
    blocks.push_back({layer.layer(), layer.Declare({name + ".weight", {kWidth, kWidth}, sluice::Normal(0.2)}),
                      layer.Declare({name + ".bias", {kWidth}, sluice::Normal(1)})});
  }
  return [blocks](const sluice::Value& input, sluice::LayerContext& context) -> sluice::Value {
    at::Tensor hidden = input.toTensor();
    for (const Block& block : blocks) {
      hidden = hidden.add(sluice::Linear(context, hidden, block.weight, &block.bias).tanh());
      if (block.index == kExitBlock) context.AddLoss("early_exit", SquaredError(hidden, context.SideInput("label")));
    }
    return hidden;
  };
}

absl::Status Train(const std::string& schedule) {
  sluice::Model model{.side_inputs = {"label"}, .build_stage = BuildStage};
  for (int i = 0; i < kBlocks; ++i) model.layers.push_back({"block" + std::to_string(i)});
  model.auxiliary_losses["early_exit"] = {.coefficient = 0.5};
  model.loss = [](const sluice::Value& output, const sluice::Value& target, sluice::LayerContext&) {
    const at::Tensor& hidden = output.toTensor();
    return sluice::LossTerms{SquaredError(hidden, target), hidden.new_full({}, hidden.size(0))};
  };

  SLUICE_ASSIGN_OR_RETURN(const auto session, sluice::JoinJob());
  SLUICE_RETURN_IF_ERROR(sluice::TakeCores(*session, at::kCPU, /*threads=*/1));
  const sluice::PipelineOptions options{.layout = {.schedule = schedule}, .optimizer = {.lr = 0.01}};
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, sluice::Pipeline::Create(*session, model, options));

  const at::Tensor x = at::linspace(-2, 2, 50);
  SLUICE_ASSIGN_OR_RETURN(sluice::Batch batch, sluice::SplitBatch(x.unsqueeze(1).repeat({1, kWidth}), x.cos(), 4));
  for (sluice::Microbatch& microbatch : batch) microbatch.side_inputs["label"] = microbatch.target;
  for (int step = 1; step <= 200; ++step) {
    SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
    SLUICE_ASSIGN_OR_RETURN(const sluice::StepResult result, pipeline->Step());
    if (session->rank() == 0 && step % 50 == 0)
      std::cout << "step " << step << " loss " << result.loss << " early exit " << result.metrics.at("early_exit")
                << "\n";
  }
  SLUICE_RETURN_IF_ERROR(sluice::ExportWeights(*pipeline, "early_exit.safetensors"));
  return session->Leave();
}

int main(int argc, char** argv) {
  const absl::Status status = Train(argc > 1 ? argv[1] : "auto");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
