// What the `sluice` commands train: a model and its data. A program registers its own before it calls Main().

#ifndef SLUICE_TRAINER_TASK_H_
#define SLUICE_TRAINER_TASK_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// The config's model.path, data.path and train.seed. A path that is not set is empty.
struct TaskSettings {
  std::filesystem::path model_path;
  std::filesystem::path data_path;
  uint64_t seed = 1;
};

struct Task {
  Model model;

  // For a task that reads its own data: the number of samples, and a function that makes a microbatch from sample
  // indices. `read` gets the same indices under any parallel layout. A task with no data can only be served to a
  // driver, and needs a `check`.
  int64_t samples = 0;
  std::function<absl::StatusOr<Microbatch>(std::span<const int64_t> samples)> read;

  // Set these in place of `samples` and `read` for a language model that reads data.path as the built-in models do. The
  // model's input is int64 tokens [batch, length], and its target is the next token for each position.
  int64_t vocabulary_size = 0;
  int64_t max_sequence_length = 0;
  // Whether the model's loss also takes the tuple (target, weights), which a driver may send.
  bool takes_weights = false;

  // Validates a driver's microbatches. If unset, a language model's must be int64 tokens [batch, length], and any other
  // model's must match the task's own data in structure, dtypes and all dimensions but the first.
  MicrobatchCheck check;

  // Loads the initial weights. If unset, they come from model.path, which is a safetensors file or a folder with
  // model.safetensors. Nothing is loaded if model.init is random, or if there is neither `load` nor model.path.
  ParameterLoader load;
  // Collective. Writes the trained model as a new folder. If unset, the weights are written to model.safetensors there.
  std::function<absl::Status(Pipeline& pipeline, const std::filesystem::path& folder)> save;

  // Declares that no token of a language model sees beyond the document that models/side_inputs.h puts it in, and that
  // positions restart with each document. Only then may a config ask for data.padding: none.
  bool respects_documents = false;
};

using TaskFactory = std::function<absl::StatusOr<Task>(const TaskSettings&)>;

// Registers a task for configs whose model.name is `name`. If only one task is registered, it is also used for configs
// with neither model.name nor model.path. `make` runs on every rank, and should be quick.
void RegisterModel(std::string name, TaskFactory make);

namespace internal {

std::map<std::string, TaskFactory>& RegisteredModels();

}  // namespace internal

}  // namespace sluice

#endif  // SLUICE_TRAINER_TASK_H_
