// Finds and downloads models by their name on the Hugging Face Hub, in the cache that huggingface_hub uses.

#ifndef SLUICE_MODELS_HF_HUB_H_
#define SLUICE_MODELS_HF_HUB_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

// Returns the local folder of the model OWNER/NAME or OWNER/NAME@REVISION. First downloads, with a progress display,
// whatever the cache lacks of the config, the tokenizer and, if `weights` is set, the weights. Honours the
// environment variables in docs/finetuning.md. A cached model is not checked for a newer revision. An uncached model is
// bad input if HF_HUB_OFFLINE is set, or if the Hub lacks it or denies access.
absl::StatusOr<std::filesystem::path> FindHubModel(const std::string& name, bool weights);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_HUB_H_
