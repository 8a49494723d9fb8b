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
  // The same for an embedding, whose `in` is the vocabulary.
  static constexpr char kEmbeddingA[] = ".lora_embedding_A";
  static constexpr char kEmbeddingB[] = ".lora_embedding_B";
  // The suffix of the trained copy of a module in `saved`. In the adapter's file, the copy has the original's name.
  static constexpr char kSaved[] = ".modules_to_save.weight";
  static constexpr char kAbsmax[] = ".absmax";
  static constexpr char kHead[] = "lm_head";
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
  static bool MatchesAny(const std::vector<std::string>& targets, std::string_view module);
  bool Quantizes(std::string_view module) const { return quantized && !MatchesAny(wide, module); }
  // Returns the module of an adapter's parameter, or nothing for a parameter of the base model.
  static std::string_view ModuleOf(std::string_view parameter);
  // Returns what the A matrix called `name`, `a`, and its `b` add to their module's weight, in fp32.
  at::Tensor Change(std::string_view name, const at::Tensor& a, const at::Tensor& b) const;

  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  // The modules that get an adapter; see Matches(). If empty, every linear projection in the blocks gets one.
  std::vector<std::string> targets;
  // The folder or hub name of the base model.
  std::string base;
  // Whether the base model's linear weights are [in, out], which PEFT calls `fan_in_fan_out`.
  bool transposed = false;
  // Which of the embedding and the head are trained in full, as `modules_to_save` in PEFT; see Matches().
  std::vector<std::string> saved;
  // QLoRA: whether the blocks' projections are held in NF4, apart from those fused with one of the modules in `wide`.
  // Such a projection's weight is its codes, and its absolute maxima have the weight's name plus kAbsmax.
  bool quantized = false;
  std::vector<std::string> wide;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_LORA_H_
