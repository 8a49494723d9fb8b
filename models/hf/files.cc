#include "sluice/models/hf/files.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/ascii.h"
#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<std::set<std::string>> ShardNames(const std::filesystem::path& index) {
  SLUICE_ASSIGN_OR_RETURN(Json json, ReadJsonObject(index));
  if (!json["weight_map"].is_object()) return BadInput(index.string(), ": has no weight_map");
  std::set<std::string> names;
  for (const Json& name : json["weight_map"]) {
    if (!name.is_string() || !IsPlainName(name.get<std::string>())) {
      return BadInput(index.string(), ": ", name.dump(), " is not the name of a file in its folder");
    }
    names.insert(name);
  }
  return names;
}

absl::Status RefuseOtherWeights(const std::string& model, const std::set<std::string>& names) {
  for (const std::string& name : names) {
    const std::filesystem::path lower = absl::AsciiStrToLower(name);
    const auto is_any = [](const std::string& word, std::initializer_list<const char*> words) {
      return std::ranges::count(words, word) > 0;
    };
    if (is_any(lower.stem(), {"training_args", "optimizer", "scheduler", "rng_state", "scaler"})) continue;
    const bool pickle = is_any(lower.extension(), {".bin", ".pt", ".pth", ".ckpt", ".pkl"});
    if (lower.extension() == ".safetensors")
      return BadInput(model, ": has ", name, ", but weights must be in ", kHfWeightsFile, ", or be listed in ",
                      kHfIndexFile);
    if (pickle || is_any(lower.extension(), {".gguf", ".ggml", ".h5", ".keras", ".msgpack", ".onnx", ".npz", ".distcp",
                                             ".nemo", ".tflite"}))
      return BadInput(model, ": ", name, pickle ? " is a pickle" : " is not safetensors",
                      ", so save the model again with transformers' save_pretrained()");
  }
  return absl::OkStatus();
}

absl::Status RefuseOtherWeights(const std::filesystem::path& folder) {
  constexpr size_t kMostFiles = 10'000;
  std::set<std::string> own;
  std::set<std::string> deeper;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end;
       !error && entry != end && own.size() + deeper.size() < kMostFiles; entry.increment(error))
    (entry.depth() == 0 ? own : deeper).insert(entry->path().lexically_relative(folder));
  SLUICE_RETURN_IF_ERROR(RefuseOtherWeights(folder, own));
  return RefuseOtherWeights(folder, deeper);
}

}  // namespace sluice
