// Low-rank adapters, as PEFT names and stores them.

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
  // After a module's name. A is [rank, in] and B [out, rank].
  static constexpr char kA[] = ".lora_A.weight";
  static constexpr char kB[] = ".lora_B.weight";
  // Before it, in the adapter's file.
  static constexpr char kFilePrefix[] = "base_model.model.";
  static constexpr char kConfigFile[] = "adapter_config.json";
  static constexpr char kWeightsFile[] = "adapter_model.safetensors";

  // To and from that config. A setting that we do not implement is bad input.
  Json ToJson() const;
  static absl::StatusOr<Lora> Parse(const Json& json);

  double scale() const { return alpha / static_cast<double>(rank); }
  // A target matches a module's whole name, or its end from a dot.
  static bool Matches(std::string_view target, std::string_view module);
  // The weight with the adapter folded in, in float32.
  at::Tensor Merged(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b) const;

  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  // Empty: every projection in the blocks.
  std::vector<std::string> targets;
  // The folder or hub name of the model that it adapts.
  std::string base;
  // Whether that model's weights are [in, out].
  bool transposed = false;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_LORA_H_
