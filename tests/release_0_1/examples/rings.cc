// A program with every `sluice` command, for its own model and data. Try `rings run examples/rings.yaml`.

#include "sluice/sluice.h"
#include "torch/nn/modules/linear.h"

// Tells which of three rings a point lies on.
absl::StatusOr<sluice::Task> Rings(const sluice::TaskSettings& /*settings*/) {
  sluice::Task task;
  task.model.layers = {
      sluice::ModuleLayer("in", [] { return torch::nn::Linear(2, 32); }),
      sluice::FunctionLayer("bend", [](const at::Tensor& x) { return at::gelu(x); }),
      sluice::ModuleLayer("hidden", [] { return torch::nn::Linear(32, 32); }),
      sluice::FunctionLayer("squash", at::tanh),
      sluice::ModuleLayer("out", [] { return torch::nn::Linear(32, 3); }),
  };
  task.model.loss = sluice::MeanOverSamples(
      [](const at::Tensor& y, const at::Tensor& ring) { return at::cross_entropy_loss(y, ring); });
  task.model.metrics["accuracy"] = sluice::MeanOverSamples(
      [](const at::Tensor& y, const at::Tensor& ring) { return y.argmax(1).eq(ring).to(at::kFloat).mean(); });

  task.samples = 3000;
  task.read = [](std::span<const int64_t> samples) {
    const at::Tensor index = at::tensor(at::IntArrayRef(samples.data(), samples.size()));
    const at::Tensor ring = index.remainder(3);
    return sluice::Microbatch{at::stack({index.cos(), index.sin()}, 1).mul(ring.add(1).unsqueeze(1)), ring};
  };
  return task;
}

int main(int argc, char** argv) {
  sluice::RegisterModel("rings", Rings);
  return sluice::Main(argc, argv);
}
