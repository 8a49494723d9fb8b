// Opens the model and the data that a config names, and fills in the defaults that depend on them.

#ifndef SLUICE_TRAINER_JOB_TASK_H_
#define SLUICE_TRAINER_JOB_TASK_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/trainer/eval_prompts.h"
#include "sluice/trainer/export/model_export.h"
#include "sluice/trainer/job_data.h"
#include "sluice/trainer/job_identity.h"
#include "sluice/trainer/task.h"

namespace sluice {

struct JobTask : Task {
  // A task that needs no data may have no samples. One that needs only shapes leaves out data that cannot be read, with
  // a warning.
  enum class Needs : uint8_t { kShapes, kWeights, kWeightsAndData };

  // Opens a registered model, or else the Hugging Face folder at model.path. Fills in the config's model.name, and for
  // a language model data.sequence_length and the lora section.
  static absl::StatusOr<JobTask> Open(LoadedConfig& config, Needs needs);

  bool takes_tokens() const { return sequence_length > 0; }

  // The sequence length, or zero for a task that reads its own data.
  int64_t sequence_length = 0;
  // The samples, which Task::read reads too. A sample of a model that takes no tokens counts as one token.
  JobData data;
  // The FLOP counts for MFU, and the sizes for the planner. Only a built-in model has them.
  std::optional<ModelFlops> work;
  std::optional<ModelShape> shape;
  // Whether the model trains through its class in `transformers`.
  bool foreign = false;
  std::filesystem::path tokenizer_folder;
  // How `sluice export` turns a checkpoint into a model folder. Task::save uses it too, unless the task has its own.
  ModelExport model_export;
  bool uses_model_export = false;
  JobIdentity identity;
  // Null unless the job trains and has eval.prompts.
  std::shared_ptr<const EvalPrompts> prompts;
  std::vector<std::string> warnings;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_TASK_H_
