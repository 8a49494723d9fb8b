// Hugging Face model folders, in and out.
#ifndef SLUICE_MODELS_HF_FOLDER_H_
#define SLUICE_MODELS_HF_FOLDER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/pipeline.h"
#include "sluice/models/hf_weights.h"
#include "sluice/models/language_model.h"

namespace sluice {

class HfFolder {
 public:
  struct Options {
    // Otherwise only config.json is read.
    bool pretrained = true;
    // Replaces all of the model's dropout rates, for this run only.
    std::optional<double> dropout;
  };

  // Checks config.json, and that the weights' names and shapes fit it. Anything wrong is bad input that names the file.
  static absl::StatusOr<HfFolder> Open(const std::filesystem::path& path, const Options& options);

  const LanguageModel& model() const { return model_; }
  // config.json on one line.
  const std::string& config_text() const { return config_text_; }
  // Null unless pretrained.
  const std::shared_ptr<const HfWeights>& weights() const { return weights_; }
  // Tensors in the files that the model has no place for, and that an export will lack.
  const std::vector<std::string>& unused_weights() const { return unused_weights_; }

  // Collective. Rank 0 writes the pipeline's weights, this folder's config and its tokenizer files to `destination`,
  // which must not exist, and which appears whole or not at all. Without `dtype`, each weight keeps its source's.
  absl::Status Export(Pipeline& pipeline, const std::filesystem::path& destination,
                      std::optional<at::ScalarType> dtype) const;

 private:
  absl::Status CheckWeights();

  LanguageModel model_;
  std::string config_text_;
  // Read at the start, so that the export at the end does not depend on the source still being there.
  std::map<std::string, std::string> companion_files_;
  std::shared_ptr<const HfWeights> weights_;
  std::vector<std::string> unused_weights_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_FOLDER_H_
