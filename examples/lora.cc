// Fine-tunes a built-in model with LoRA in a loop of its own, exports the adapter, and continues a text with it.
// Usage: mpirun -n 2 lora MODEL DATA TEXT, from a folder that the ranks share.
#include <iostream>
#include <string>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "sluice/sluice.h"

absl::Status FineTune(const std::string& model, const std::string& data, const std::string& text) {
  SLUICE_ASSIGN_OR_RETURN(const sluice::Task task,
                          sluice::OpenTask({"model.path=" + model, "data.path=" + data, "lora.rank=4"}));
  SLUICE_ASSIGN_OR_RETURN(const auto session, sluice::JoinJob());
  SLUICE_RETURN_IF_ERROR(sluice::TakeCores(*session, at::kCPU, /*threads=*/1));
  const sluice::PipelineOptions options{.optimizer = {.lr = 0.01}, .load = task.load};
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, sluice::Pipeline::Create(*session, task.model, options));

  for (int64_t step = 0; step < 10; ++step) {
    sluice::Batch batch(2);
    for (int64_t sample = 2 * step; sluice::Microbatch& microbatch : batch) {
      SLUICE_ASSIGN_OR_RETURN(microbatch, task.read(std::vector{sample++ % task.samples}));
    }
    SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
    SLUICE_RETURN_IF_ERROR(pipeline->Step().status());
  }
  SLUICE_RETURN_IF_ERROR(task.save(*pipeline, "adapter"));

  SLUICE_ASSIGN_OR_RETURN(const sluice::TextCodec codec, sluice::TextCodec::Open(model));
  SLUICE_ASSIGN_OR_RETURN(std::vector<int32_t> tokens, codec.Encode(text));
  const at::Generator generator = at::detail::createCPUGenerator();
  for (int count = 0; count < 8; ++count) {
    SLUICE_ASSIGN_OR_RETURN(const int32_t next,
                            sluice::NextToken(*pipeline, /*sequence=*/0, tokens, {.temperature = 0}, generator));
    if (next == codec.eos_token_id()) break;
    tokens = {next};
    if (session->rank() == 0) std::cout << codec.Decode(tokens) << std::flush;
  }
  return session->Leave();
}

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 4 ? FineTune(argv[1], argv[2], argv[3]) : absl::InvalidArgumentError("usage: lora MODEL DATA TEXT");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
