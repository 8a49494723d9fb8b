// Opens a Hugging Face model folder: its config.json, its weights and the tokenizer files that an export copies.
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
    // Whether to open the weights. If false, the folder needs none.
    bool pretrained = true;
    // Replaces all of the model's dropout rates, for this run only.
    std::optional<double> dropout;
    // The config's model.implementation, and what a model that goes through `transformers` needs besides.
    std::string implementation;
    std::string precision = "fp32";
    bool trust_remote_code = false;
  };

  // Opens a folder, given its absolute path or its hub name. Checks config.json, and that the weights' names and shapes
  // match it. Every problem is bad input that names the file.
  static absl::StatusOr<HfFolder> Open(const std::filesystem::path& name, const Options& options);

  const std::filesystem::path& path() const { return path_; }

  const LanguageModel& model() const { return model_; }
  // The contents of config.json, as JSON on one line.
  const std::string& config_text() const { return config_text_; }
  // The model's weights, or null unless Options::pretrained was set.
  const std::shared_ptr<const HfWeights>& weights() const { return weights_; }
  // The names of tensors in the weight files that are not parameters of the model. An export will lack them.
  const std::vector<std::string>& unused_weights() const { return unused_weights_; }

  // The name of the embedding's weight, and whether the head shares it.
  const std::string& embedding_name() const { return embedding_name_; }
  bool ties_head() const { return ties_head_; }

  // Whether bitsandbytes has quantized the model, and the modules whose matrices it has left as they were.
  bool quantized() const { return quantized_; }
  const std::vector<std::string>& wide_modules() const { return wide_modules_; }

  // Returns, by name, the files that an export has beside its weights: the config and the tokenizer's files.
  std::map<std::string, std::string> ExportFiles() const;
  // Returns the EOS tokens that generation_config.json lists.
  std::set<int32_t> EosTokenIds() const;
  // Each parameter's dtype and shape in the weight files, by name. Empty unless Options::pretrained was set.
  const std::map<std::string, at::ScalarType>& source_dtypes() const { return source_dtypes_; }
  const std::map<std::string, std::vector<int64_t>>& source_shapes() const { return source_shapes_; }

 private:
  absl::Status CheckWeights(const std::deque<Parameter>& parameters);
  absl::Status CheckForeignWeights(const ForeignWeights& foreign, const std::deque<Parameter>& parameters);

  std::filesystem::path path_;
  LanguageModel model_;
  std::string config_text_;
  std::string embedding_name_;
  bool ties_head_ = false;
  bool quantized_ = false;
  std::vector<std::string> wide_modules_;
  // The tokenizer and generation files, by name. They are read at the start, so that the export at the end does not
  // depend on the source folder still being there.
  std::map<std::string, std::string> companion_files_;
  std::shared_ptr<const HfWeights> weights_;
  std::vector<std::string> unused_weights_;
  std::map<std::string, at::ScalarType> source_dtypes_;
  std::map<std::string, std::vector<int64_t>> source_shapes_;
};

// Returns, by name, the tokenizer and generation files that `folder` has.
absl::StatusOr<std::map<std::string, std::string>> ReadCompanionFiles(const std::filesystem::path& folder);

// Returns `config`, the text of a config.json, with its dtype set to `dtype`, and if `unties` is set with a head of its
// own.
absl::StatusOr<std::string> ExportedConfig(const std::string& config, at::ScalarType dtype, bool unties);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_FOLDER_H_
