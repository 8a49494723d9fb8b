// How a trained model becomes a folder, from a running job or from one of its checkpoints.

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

// Of a value of model.export_dtype. None for "source".
std::optional<at::ScalarType> ExportDtype(const std::string& setting);

struct ModelExport {
  // To and from some of a checkpoint's files. One that a trainer of the user's own saved has none.
  Files Pack() const;
  static absl::StatusOr<ModelExport> Unpack(const Files& packed);

  // The folder must be new, and appears whole or not at all. The first is collective.
  absl::Status Write(Pipeline& pipeline, const std::filesystem::path& folder) const;
  absl::Status Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const;

  // To stand beside the weights. A config.json among them is told their dtype.
  Files files;
  // By name. Others keep the dtype that they were trained in.
  std::map<std::string, at::ScalarType> source_dtypes;
  // In place of both, for all floating-point tensors.
  std::optional<at::ScalarType> dtype;
  // With one, the folder holds the adapter, or if `merged` the model with it folded in.
  std::optional<Lora> lora;
  bool merged = false;
  // HfWeights::Fingerprint() of the adapter's base, which a checkpoint lacks.
  uint64_t base_fingerprint = 0;
  // In a running job, the pretrained model's files. Pack() leaves them out.
  std::shared_ptr<const HfWeights> base_weights;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_MODEL_EXPORT_H_
