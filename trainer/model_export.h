// Exports a trained model as a folder, from a running job or from one of its checkpoints.

#ifndef SLUICE_TRAINER_MODEL_EXPORT_H_
#define SLUICE_TRAINER_MODEL_EXPORT_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/engine/pipeline.h"
#include "sluice/models/hf/weights.h"
#include "sluice/models/lora.h"

namespace sluice {

// Returns the dtype that a value of model.export_dtype names, or nullopt for "source".
std::optional<at::ScalarType> ExportDtype(const std::string& setting);

struct ModelExport {
  // Convert these settings to and from files that a checkpoint stores. For a checkpoint without those files, such as
  // one from a user's own training loop, Unpack() returns the defaults.
  Files Pack() const;
  static absl::StatusOr<ModelExport> Unpack(const Files& packed);

  // Write the model to `folder`, which must be new and appears atomically. The overload for a pipeline is collective.
  absl::Status Write(Pipeline& pipeline, const std::filesystem::path& folder) const;
  absl::Status Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const;

  // The files to write beside the weights. A config.json among them gets its dtype set to that of the weights.
  Files files;
  // The dtype of each tensor in the source model, by name. Tensors that are not listed keep their training dtype.
  std::map<std::string, at::ScalarType> source_dtypes;
  // If set, the dtype of all floating-point tensors, which overrides `source_dtypes`.
  std::optional<at::ScalarType> dtype;
  // If `lora` is set, the folder holds only the adapter, or with `merged` the whole model with the adapter merged in.
  std::optional<Lora> lora;
  bool merged = false;
  // HfWeights::Fingerprint() of the adapter's base model, whose weights a checkpoint does not contain.
  uint64_t base_fingerprint = 0;
  // In a running job, the pretrained model's files. Pack() leaves them out.
  std::shared_ptr<const HfWeights> base_weights;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_MODEL_EXPORT_H_
