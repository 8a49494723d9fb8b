// Models by their name on the Hugging Face Hub, in the cache that its own client uses.

#ifndef SLUICE_MODELS_HF_HUB_H_
#define SLUICE_MODELS_HF_HUB_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

// The folder of OWNER/NAME or OWNER/NAME@REVISION. What the cache lacks of its config, its tokenizer and, if they are
// wanted, its weights is downloaded first, with progress. It follows HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and
// HF_HUB_OFFLINE. A model that the cache has is not looked up again.
absl::StatusOr<std::filesystem::path> FindHubModel(const std::string& name, bool weights);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_HUB_H_
