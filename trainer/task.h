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

// From the config. A path that is not set is empty.
struct TaskSettings {
  std::filesystem::path model_path;
  std::filesystem::path data_path;
  uint64_t seed = 1;
};

struct Task {
  Model model;

  // Its own data: the number of samples, and a function that makes a microbatch of some of them. It is called with the
  // same indices on any layout. A task with no data can only be served, and needs a `check`.
  int64_t samples = 0;
  std::function<absl::StatusOr<Microbatch>(std::span<const int64_t> samples)> read;

  // Or else these, for a language model that takes data.path as the built-in ones do. Its input is int64 tokens
  // [batch, length], and its target the token after each.
  int64_t vocabulary_size = 0;
  int64_t max_sequence_length = 0;
  // Whether its loss also takes the tuple (target, weights), which a driver may send.
  bool takes_weights = false;

  // For a driver's batches. Unset: they must be tokens as above, or like the task's own in structure, dtypes and all
  // dimensions but the first.
  MicrobatchCheck check;

  // Unset: model.path, if there is one and model.init is not random, is a safetensors file or a folder with
  // model.safetensors.
  ParameterLoader load;
  // Collective. Writes the trained model as a new folder. Unset: that holds model.safetensors.
  std::function<absl::Status(Pipeline& pipeline, const std::filesystem::path& folder)> save;
};

using TaskFactory = std::function<absl::StatusOr<Task>(const TaskSettings&)>;

// For configs whose model.name is `name`. If only one is registered, it is also for those that name none and have no
// model.path. `make` runs on every rank, and should be quick.
void RegisterModel(std::string name, TaskFactory make);

namespace internal {

std::map<std::string, TaskFactory>& RegisteredModels();

}  // namespace internal

}  // namespace sluice

#endif  // SLUICE_TRAINER_TASK_H_
