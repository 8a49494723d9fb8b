// The built-in models, LoRA and the data readers, for a program that has its own training loop.

#ifndef SLUICE_TRAINER_PRETRAINED_H_
#define SLUICE_TRAINER_PRETRAINED_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/trainer/task.h"

namespace sluice {

// Opens what `sluice run` would train with these settings, which are keys of a config as the command line takes them:
//
//   OpenTask({"model.path=HuggingFaceTB/SmolLM2-135M", "lora.rank=8", "data.path=chat.jsonl"})
//
// Give the task's `model` and `load` to Pipeline::Create(), make microbatches with `read`, and export with `save`.
// Without data.path it has no samples. The sections model, lora and data apply, and train.seed. data.shuffle, data.mix
// and other keys are bad input. Warnings go to standard error.
absl::StatusOr<Task> OpenTask(const std::vector<std::string>& settings);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PRETRAINED_H_
