// Finds discs in noisy pictures with a pipelined U-Net: skip connections, batch norm, a metric and a torch::optim
// optimizer. Usage: mpirun -n 2 unet [SCHEDULE], from a folder that the ranks share.

#include <iostream>

#include "sluice/sluice.h"
#include "torch/nn/modules/activation.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/conv.h"
#include "torch/optim/rmsprop.h"

namespace {

namespace nn = torch::nn;

auto Block(int in, int out) {
  return [=] {
    return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1).bias(false)), nn::BatchNorm2d(out),
                          nn::ReLU());
  };
}

// The layers pass a stack of tensors. Its top is the one being worked on, and the rest are the skip connections.
std::vector<at::Tensor> Down(nn::SequentialImpl& block, const sluice::Value& input) {
  std::vector<at::Tensor> stack = input.toTensorVector();
  stack.back() = block.forward(stack.back());
  stack.push_back(at::avg_pool2d(stack.back(), 2));
  return stack;
}

std::vector<at::Tensor> Up(nn::SequentialImpl& block, const sluice::Value& input) {
  std::vector<at::Tensor> stack = input.toTensorVector();
  const at::Tensor coarse = stack.back().repeat_interleave(2, 2).repeat_interleave(2, 3);
  stack.pop_back();
  stack.back() = block.forward(at::cat({coarse, stack.back()}, 1));
  return stack;
}

sluice::Model UNet() {
  sluice::Model model;
  model.layers = {
      sluice::FunctionLayer("push", [](const at::Tensor& picture) { return std::vector{picture}; }),
      sluice::ModuleLayer("down1", Block(1, 4), {}, Down),
      sluice::ModuleLayer("down2", Block(4, 8), {}, Down),
      sluice::ModuleLayer("up2", Block(16, 8), {}, Up),
      sluice::ModuleLayer("up1", Block(12, 4), {}, Up),
      sluice::FunctionLayer("pop", [](const sluice::Value& stack) { return stack.toTensorVector()[0]; }),
      sluice::ModuleLayer("head", [] { return nn::Conv2d(4, 1, 1); }),
  };
  model.loss = sluice::MeanOverSamples([](const at::Tensor& logits, const at::Tensor& mask) {
    return at::binary_cross_entropy_with_logits(logits, mask);
  });
  model.metrics["accuracy"] = sluice::MeanOverSamples(
      [](const at::Tensor& logits, const at::Tensor& mask) { return logits.gt(0).eq(mask).to(at::kFloat).mean(); });
  return model;
}

// The same on every rank.
absl::StatusOr<sluice::Batch> Discs(int seed) {
  at::manual_seed(seed);
  const at::Tensor line = at::arange(16.0);
  const at::Tensor centres = at::rand({2, 10, 1, 1, 1}).mul(16);
  const at::Tensor masks = at::hypot(line.unsqueeze(1) - centres[0], line - centres[1]).lt(6).to(at::kFloat);
  return sluice::SplitBatch(masks + at::randn_like(masks), masks, /*microbatches=*/3);
}

absl::Status Train(const std::string& schedule) {
  SLUICE_ASSIGN_OR_RETURN(const auto session, sluice::JoinJob());
  SLUICE_RETURN_IF_ERROR(sluice::TakeCores(*session, at::kCPU, /*threads=*/1));
  SLUICE_ASSIGN_OR_RETURN(const sluice::Batch unseen, Discs(0));
  sluice::PipelineOptions options{.layout = {.schedule = schedule}, .sample = unseen[0], .microbatches = 3};
  options.optimizer.torch = [](const sluice::StageParameters& stage) {
    return std::make_shared<torch::optim::RMSprop>(stage.tensors, /*lr=*/0.01);
  };

  SLUICE_ASSIGN_OR_RETURN(const sluice::VerifyReport report, sluice::Verify(*session, UNet(), options, unseen));
  if (!report.ok()) return absl::InternalError(report.ToString());

  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, sluice::Pipeline::Create(*session, UNet(), options));
  for (int step = 1; step <= 30; ++step) {
    SLUICE_ASSIGN_OR_RETURN(const sluice::Batch batch, Discs(step));
    SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
    SLUICE_RETURN_IF_ERROR(pipeline->Step().status());
  }
  SLUICE_ASSIGN_OR_RETURN(const sluice::Evaluation result, pipeline->Forward(unseen));
  if (session->rank() == 0) {
    SLUICE_ASSIGN_OR_RETURN(const sluice::Value logits, sluice::JoinSamples(result.outputs));
    std::cout << logits.toTensor().sizes() << " accuracy " << result.losses.total.metrics.at("accuracy").mean() << "\n";
  }
  SLUICE_RETURN_IF_ERROR(sluice::ExportWeights(*pipeline, "unet.safetensors"));
  return session->Leave();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = sluice::CatchExceptions([&] { return Train(argc > 1 ? argv[1] : "auto"); });
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
