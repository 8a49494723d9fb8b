// Exports a trained model as a folder, from a running job or from one of its checkpoints.

#ifndef SLUICE_TRAINER_EXPORT_MODEL_EXPORT_H_
#define SLUICE_TRAINER_EXPORT_MODEL_EXPORT_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/engine/pipeline.h"
#include "sluice/models/hf/adapter.h"
#include "sluice/models/hf/folder.h"
#include "sluice/models/lora.h"

namespace sluice {

// Returns the dtype that a value of model.export_dtype names, or nullopt for "source".
std::optional<at::ScalarType> ExportDtype(const std::string& setting);

struct ModelExport {
  // Convert these settings to and from files that a checkpoint stores. For a checkpoint without those files, such as
  // one from a user's own training loop, Unpack() returns the defaults.
  Files Pack() const;
  static absl::StatusOr<ModelExport> Unpack(const Files& packed);

  // Returns the settings that export a model of `folder`, with the tokenizer and the chat templates of
  // `tokenizer_folder`, or with the template in the file `chat_template` if that is not empty.
  static absl::StatusOr<ModelExport> Of(const HfFolder& folder, const std::filesystem::path& tokenizer_folder,
                                        const std::filesystem::path& chat_template = {});

  // Write the model to `folder`, which must be new and appears atomically. The overload for a pipeline is collective.
  // They return kOutOfRange if a weight is too large for the export's dtype, and warn if merging an adapter rounds much
  // of it away.
  absl::Status Write(Pipeline& pipeline, const std::filesystem::path& folder) const;
  absl::Status Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const;
  absl::Status Write(const Adapter& adapter, const std::filesystem::path& folder) const;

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
  // The pretrained model, if Of() was given one. Pack() leaves it out.
  std::shared_ptr<const HfFolder> base;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXPORT_MODEL_EXPORT_H_
