// The settings of a LoRA adapter, with the parameter names and file format of Hugging Face's PEFT.

#ifndef SLUICE_MODELS_LORA_H_
#define SLUICE_MODELS_LORA_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

struct Lora {
  // The suffixes that follow a module's name in the names of its adapter matrices. A is [rank, in] and B is [out,
  // rank].
  static constexpr char kA[] = ".lora_A.weight";
  static constexpr char kB[] = ".lora_B.weight";
  // The prefix of every tensor's name in the adapter's weights file.
  static constexpr char kFilePrefix[] = "base_model.model.";
  static constexpr char kConfigFile[] = "adapter_config.json";
  static constexpr char kWeightsFile[] = "adapter_model.safetensors";

  // Convert to and from adapter_config.json. Parse() returns bad input for a setting that Sluice does not implement.
  Json ToJson() const;
  static absl::StatusOr<Lora> Parse(const Json& json);

  double scale() const { return alpha / static_cast<double>(rank); }
  // Returns whether `target` is the module's whole name, or a suffix of the name that follows a dot.
  static bool Matches(std::string_view target, std::string_view module);
  // Returns `weight` with the adapter merged in, in fp32: weight + scale() * B * A.
  at::Tensor Merged(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b) const;

  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  // The modules that get an adapter; see Matches(). If empty, every linear projection in the blocks gets one.
  std::vector<std::string> targets;
  // The folder or hub name of the base model.
  std::string base;
  // Whether the base model's linear weights are [in, out], which PEFT calls `fan_in_fan_out`.
  bool transposed = false;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_LORA_H_
