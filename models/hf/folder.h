// Hugging Face model folders.
#ifndef SLUICE_MODELS_HF_FOLDER_H_
#define SLUICE_MODELS_HF_FOLDER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/models/hf/weights.h"
#include "sluice/models/language_model.h"

namespace sluice {

class HfFolder {
 public:
  struct Options {
    // Otherwise the weights are not read.
    bool pretrained = true;
    // Replaces all of the model's dropout rates, for this run only.
    std::optional<double> dropout;
  };

  // From an absolute path or a hub name. Checks config.json, and that the weights' names and shapes fit it. Anything
  // wrong is bad input that names the file.
  static absl::StatusOr<HfFolder> Open(const std::filesystem::path& name, const Options& options);

  const std::filesystem::path& path() const { return path_; }

  const LanguageModel& model() const { return model_; }
  // config.json on one line.
  const std::string& config_text() const { return config_text_; }
  // Null unless pretrained.
  const std::shared_ptr<const HfWeights>& weights() const { return weights_; }
  // Tensors in the files that the model has no place for, and that an export will lack.
  const std::vector<std::string>& unused_weights() const { return unused_weights_; }

  // What an export has beside its weights: the config, and the tokenizer's files.
  std::map<std::string, std::string> ExportFiles(const std::vector<int32_t>& more_end_tokens = {}) const;
  // Those at which its generation_config.json stops.
  std::set<int32_t> EndTokens() const;
  // By parameter, if pretrained.
  const std::map<std::string, at::ScalarType>& source_dtypes() const { return source_dtypes_; }

 private:
  absl::Status CheckWeights();

  std::filesystem::path path_;
  LanguageModel model_;
  std::string config_text_;
  // Read at the start, so that the export at the end does not depend on the source still being there.
  std::map<std::string, std::string> companion_files_;
  std::shared_ptr<const HfWeights> weights_;
  std::vector<std::string> unused_weights_;
  std::map<std::string, at::ScalarType> source_dtypes_;
};

// The text of a config.json for weights of that dtype.
absl::StatusOr<std::string> ConfigWithDtype(const std::string& config, at::ScalarType dtype);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_FOLDER_H_
