// The names of the files in a Hugging Face model folder.

#ifndef SLUICE_MODELS_HF_FILES_H_
#define SLUICE_MODELS_HF_FILES_H_

#include <array>
#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

inline constexpr char kHfWeightsFile[] = "model.safetensors";
inline constexpr char kHfIndexFile[] = "model.safetensors.index.json";
// The tokenizer and generation files that accompany a model's config and weights.
inline constexpr std::array kCompanionFiles = {"added_tokens.json", "chat_template.jinja",     "generation_config.json",
                                               "merges.txt",        "special_tokens_map.json", "tokenizer.json",
                                               "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};

// Returns the names of the shard files that a model.safetensors.index.json lists. Returns bad input if the index has no
// weight_map or names a file outside its own folder.
absl::StatusOr<std::set<std::string>> ShardNames(const std::filesystem::path& index);

// Returns bad input that names a file, if any of `names` looks like weights. Call it for a model that lacks the weight
// files that Sluice reads.
absl::Status RefuseOtherWeights(const std::string& model, const std::set<std::string>& names);
// The same for the files in a folder and in its subfolders.
absl::Status RefuseOtherWeights(const std::filesystem::path& folder);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_FILES_H_
