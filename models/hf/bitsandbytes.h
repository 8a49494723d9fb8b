// Reads models that bitsandbytes has quantized to NF4, as `transformers` saves them.

#ifndef SLUICE_MODELS_HF_BITSANDBYTES_H_
#define SLUICE_MODELS_HF_BITSANDBYTES_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/nn/ops/nf4.h"

namespace sluice {

// Removes quantization_config from the contents of a config.json, and returns whether it had one. Any other format than
// NF4 is bad input.
absl::StatusOr<bool> TakeQuantizationConfig(Json& config);

// One quantized weight, which is several tensors whose names start with the weight's. They may be in different files.
class StoredNf4 {
 public:
  static bool Exists(std::span<const SafetensorsFile> files, const std::string& name);
  // Whether the tensor only describes a quantized weight.
  static bool IsCompanion(std::string_view name);
  // Returns bad input unless the tensors make a matrix of this shape, [out, in]. `files` must outlive the result.
  static absl::StatusOr<StoredNf4> Open(std::span<const SafetensorsFile> files, const std::string& name,
                                        const std::vector<int64_t>& shape);

  // The dtype that the weight had before it was quantized.
  at::ScalarType dtype() const { return dtype_; }
  // Absolute maxima that were themselves quantized come back in fp32.
  Nf4Matrix Read() const;

 private:
  at::Tensor ReadFlat(const char* suffix) const;

  std::span<const SafetensorsFile> files_;
  std::string name_;
  std::vector<int64_t> shape_;
  at::ScalarType dtype_ = at::kBFloat16;
  bool nested_ = false;
  double offset_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_BITSANDBYTES_H_
