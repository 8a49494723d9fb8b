// The files of a Hugging Face folder.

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
// Those that go with a model, besides its config and its weights.
inline constexpr std::array kCompanionFiles = {"added_tokens.json", "chat_template.jinja",     "generation_config.json",
                                               "merges.txt",        "special_tokens_map.json", "tokenizer.json",
                                               "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};

// Those that an index lists, all in its own folder.
absl::StatusOr<std::set<std::string>> ShardNames(const std::filesystem::path& index);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_FILES_H_
