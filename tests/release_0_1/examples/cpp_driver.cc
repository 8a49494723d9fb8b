// Teaches a served model of bytes one answer, with a loss on the answer alone. Usage:
//
//   sluice run --serve examples/tiny_gpt.yaml &
//   cpp_driver runs/tiny_gpt

#include <iostream>
#include <string>
#include <vector>

#include "ATen/ATen.h"
#include "sluice/sluice.h"

absl::Status Teach(const std::string& folder) {
  const std::string question = "What holds back water? ";
  const std::string text = question + "A sluice.";
  const at::Tensor tokens = at::tensor(std::vector<int64_t>(text.begin(), text.end())).unsqueeze(0);
  const at::Tensor targets = tokens.slice(1, 1);
  const at::Tensor mask = at::arange(targets.size(1)).ge(std::ssize(question) - 1).to(at::kFloat).unsqueeze(0);
  const sluice::Samples samples{.input = tokens.slice(1, 0, -1), .target = targets, .weights = mask};

  SLUICE_ASSIGN_OR_RETURN(const auto driver, sluice::Driver::Connect({.folder = folder}));
  SLUICE_RETURN_IF_ERROR(driver->InitOptimizer({.lr = 3e-3}));
  for (int step = 1; step <= 40; ++step) {
    SLUICE_RETURN_IF_ERROR(driver->ForwardBackward(samples).status());
    SLUICE_ASSIGN_OR_RETURN(const sluice::StepResult result, driver->Step());
    if (step % 10 == 0) std::cout << "step " << result.step << " loss " << result.loss << "\n";
  }
  SLUICE_ASSIGN_OR_RETURN(const sluice::Driver::Evaluation result, driver->Forward(samples));
  std::cout << "probability " << result.outputs[0].toTensor().mul(mask).sum().exp().item<double>() << "\n";
  return driver->Finish();
}

int main(int argc, char** argv) {
  const absl::Status status = Teach(argc > 1 ? argv[1] : ".");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
