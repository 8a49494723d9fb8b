#include "sluice/models/hf/bitsandbytes.h"

#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/match.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr char kState[] = ".quant_state.bitsandbytes__nf4";
// Under double quantization, each block of this many absolute maxima has a scale, and each maximum a code of one byte.
constexpr int64_t kNestedBlock = 256;

std::pair<const SafetensorsFile*, const SafetensorsFile::Entry*> Locate(std::span<const SafetensorsFile> files,
                                                                        const std::string& name) {
  for (const SafetensorsFile& file : files) {
    if (const auto found = file.entries().find(name); found != file.entries().end()) return {&file, &found->second};
  }
  return {};
}

}  // namespace

absl::StatusOr<bool> TakeQuantizationConfig(Json& config) {
  Json given = config.value("quantization_config", Json());
  if (given.empty()) return false;
  config.erase("quantization_config");
  if (given.is_object() && (given["load_in_4bit"] == true || given["_load_in_4bit"] == true) &&
      given["bnb_4bit_quant_type"] == "nf4")
    return true;
  return BadInput("this quantization_config is not supported; of quantized models, only bitsandbytes' NF4 can be read");
}

bool StoredNf4::Exists(std::span<const SafetensorsFile> files, const std::string& name) {
  return Locate(files, name + kState).first != nullptr;
}

bool StoredNf4::IsCompanion(std::string_view name) {
  return absl::StrContains(name, ".weight.") &&
         (name.ends_with("absmax") || name.ends_with("quant_map") || name.ends_with(kState));
}

absl::StatusOr<StoredNf4> StoredNf4::Open(std::span<const SafetensorsFile> files, const std::string& name,
                                          const std::vector<int64_t>& shape) {
  SLUICE_ASSIGN_OR_RETURN(Json state, ParseJsonObject(std::string(Locate(files, name + kState).second->bytes)));
  if (state["shape"] != Json(shape))
    return BadInput("has shape ", ToText(state["shape"]), ", but config.json makes it ", ToText(Json(shape)));
  StoredNf4 stored;
  stored.files_ = files;
  stored.name_ = name;
  stored.shape_ = shape;
  stored.dtype_ = state["dtype"] == "float16" ? at::kHalf : state["dtype"] == "float32" ? at::kFloat : at::kBFloat16;
  stored.nested_ = state["nested_offset"].is_number();
  if (stored.nested_) stored.offset_ = state["nested_offset"];
  if (state["blocksize"] != kNf4Block || shape.at(1) % kNf4Block != 0 ||
      (stored.nested_ && state["nested_blocksize"] != kNestedBlock))
    return BadInput("is not quantized in blocks of ", kNf4Block, " that end with its rows");
  const auto check = [&](const char* suffix, std::optional<at::ScalarType> dtype, int64_t count) {
    const SafetensorsFile::Entry* entry = Locate(files, name + suffix).second;
    const bool fits = entry != nullptr && entry->info.dtype == dtype.value_or(entry->info.dtype) &&
                      entry->bytes.size() == count * c10::elementSize(dtype.value_or(at::kByte));
    return fits ? absl::OkStatus() : BadInput(name, suffix, " is missing, or has the wrong size or dtype");
  };
  const int64_t blocks = shape[0] * shape[1] / kNf4Block;
  // The codes may be stored as any dtype, for the sake of FSDP.
  SLUICE_RETURN_IF_ERROR(check("", std::nullopt, blocks * kNf4Block / 2));
  SLUICE_RETURN_IF_ERROR(check(".absmax", stored.nested_ ? at::kByte : at::kFloat, blocks));
  if (!stored.nested_) return stored;
  SLUICE_RETURN_IF_ERROR(check(".nested_absmax", at::kFloat, (blocks + kNestedBlock - 1) / kNestedBlock));
  SLUICE_RETURN_IF_ERROR(check(".nested_quant_map", at::kFloat, 256));
  return stored;
}

at::Tensor StoredNf4::ReadFlat(const char* suffix) const {
  const auto [file, entry] = Locate(files_, name_ + suffix);
  const at::Tensor tensor = at::empty(entry->info.shape, entry->info.dtype);
  file->CopyTo(*entry, tensor);
  return tensor.view(-1);
}

Nf4Matrix StoredNf4::Read() const {
  at::Tensor absmax = ReadFlat(".absmax");
  if (nested_) {
    const at::Tensor scales = ReadFlat(".nested_absmax").repeat_interleave(kNestedBlock).slice(0, 0, absmax.numel());
    absmax = ReadFlat(".nested_quant_map").index_select(0, absmax.to(at::kInt)).mul_(scales).add_(offset_);
  }
  return {ReadFlat("").view(at::kByte).view({shape_[0], -1}), absmax.view({shape_[0], -1})};
}

}  // namespace sluice
