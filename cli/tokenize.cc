#include "sluice/cli/tokenize.h"

#include <iostream>
#include <string>
#include <utility>

#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/data/examples/example.h"
#include "sluice/text/chat/chat_tokenizer.h"
#include "sluice/trainer/job_task.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// Rebuilds the ids and unshifted labels of sequence `index`. Its last token is known only as a target.
absl::StatusOr<Example> ExampleOf(const JobTask& task, int64_t index) {
  SLUICE_ASSIGN_OR_RETURN(const Microbatch data, task.read({&index, 1}));
  const at::Tensor inputs = data.input.toTensor().to(at::kInt).contiguous();
  const at::Tensor targets = data.target.toTensor().to(at::kInt).contiguous();
  Example example{{inputs.const_data_ptr<int32_t>(), inputs.const_data_ptr<int32_t>() + inputs.numel()},
                  {kIgnoredLabel}};
  example.labels.insert(example.labels.end(), targets.const_data_ptr<int32_t>(),
                        targets.const_data_ptr<int32_t>() + targets.numel());
  example.labels.back() == kIgnoredLabel ? example.labels.pop_back() : example.ids.push_back(example.labels.back());
  return example;
}

std::string Marked(const Example& example, const Tokenizer& tokenizer) {
  std::string text;
  bool open = false;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (std::exchange(open, example.labels[i] != kIgnoredLabel) != open) text += open ? "«" : "»";
    text += tokenizer.Decode(example.ids[i]);
  }
  return open ? text + "»" : text;
}

}  // namespace

absl::Status Tokenize(LoadedConfig config, std::optional<int64_t> shown, bool as_ids) {
  SLUICE_RETURN_IF_ERROR(CheckSettings(config));
  // The weights play no part, so they need not be downloaded.
  // An existing adapter may have its own tokenizer, and is always checked against its base model.
  if (!config.values.lora().has_path()) {
    config.values.mutable_model()->set_init("random");
    config.values.clear_lora();
  }
  SLUICE_ASSIGN_OR_RETURN(const JobTask task, JobTask::Open(config, JobTask::Needs::kWeightsAndData));
  if (!task.takes_tokens())
    return config.Refuse("model.name", "names a model that has its own data, and takes no tokens");
  for (const std::string& warning : task.warnings) Warn(warning);
  if (shown.value_or(1) > task.samples)
    return BadInput("--show is ", shown.value_or(1), ", but the data has ", Count(task.samples, "sample"));
  const int each = task.data.training.sequences_per_sample;
  if (as_ids) {
    for (int64_t index = (shown.value_or(1) - 1) * each; index < shown.value_or(task.samples) * each; ++index) {
      SLUICE_ASSIGN_OR_RETURN(const Example example, ExampleOf(task, index));
      std::cout << Json{{"input_ids", example.ids}, {"labels", example.labels}} << "\n";
    }
    return absl::OkStatus();
  }
  const proto::DataConfig& data = config.values.data();
  std::cout << (data.has_path() ? Printable(data.path()) : "data.mix") << ": "
            << Count(task.samples, each == 2 ? "pair" : "sample") << " of " << (task.data.has_examples ? "up to " : "")
            << Count(task.sequence_length, "token") << "\n";
  for (int i = 0; const MixShare& source : task.data.mix)
    std::cout << "  " << Printable(data.mix(i++).path()) << ": " << Count(source.samples, "sample") << ", weight "
              << source.weight << "\n";
  if (task.data.held_out.samples > 0) std::cout << "Held out: " << Count(task.data.held_out.samples, "sample") << "\n";
  if (!shown) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(
      const ChatTokenizer chat_tokenizer,
      ChatTokenizer::Open(config.values.data().tokenizer() == "bytes" ? "" : task.tokenizer_folder));
  std::cout << "Sample " << *shown << ", with what is trained on between « and »:\n";
  for (int side = 0; side < each; ++side) {
    SLUICE_ASSIGN_OR_RETURN(const Example example, ExampleOf(task, (*shown - 1) * each + side));
    std::cout << (each == 1   ? "\n"
                  : side == 0 ? "\nChosen:\n"
                              : "\nRejected:\n")
              << Printable(Marked(example, chat_tokenizer.tokenizer())) << "\n";
  }
  return absl::OkStatus();
}

}  // namespace sluice
