// Finds the task that a config names, and fills in what it leaves unset.

#ifndef SLUICE_TRAINER_JOB_TASK_H_
#define SLUICE_TRAINER_JOB_TASK_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/dataset.h"
#include "sluice/trainer/job_identity.h"
#include "sluice/trainer/model_export.h"
#include "sluice/trainer/task.h"

namespace sluice {

struct JobTask : Task {
  // A registered model, or else the Hugging Face folder at model.path. It sets model.name, and a language model's
  // data.sequence_length, lora.targets and lora.alpha. Without `needs_data`, there may be no samples.
  static absl::StatusOr<JobTask> Open(LoadedConfig& config, bool needs_data);

  bool takes_tokens() const { return sequence_length > 0; }

  // Zero for a task with its own data.
  int64_t sequence_length = 0;
  // Whether samples differ in length.
  bool has_examples = false;
  // As in Dataset. A sample that has no tokens counts as one.
  std::function<SequenceSize(int64_t sample)> size_of;
  // Of a built-in model.
  std::optional<ModelWork> work;
  // It may have no samples.
  Dataset held_out;
  std::filesystem::path tokenizer_folder;
  // What `sluice export` makes of a checkpoint, and `save` does unless the task has its own.
  ModelExport model_export;
  JobIdentity identity;
  std::vector<std::string> warnings;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_TASK_H_
