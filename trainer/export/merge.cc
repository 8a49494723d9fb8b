#include "sluice/trainer/export/merge.h"

#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace sluice {
namespace {

// The relative error of the adapter's change above which a merge is worth a warning.
constexpr double kTolerableError = 0.25;
constexpr int64_t kSampledRows = 256;

}  // namespace

std::vector<Export::Tensor> AdapterTensors(const std::vector<TensorInfo>& all) {
  std::vector<Export::Tensor> tensors;
  for (const TensorInfo& info : all) {
    const std::string module(Lora::ModuleOf(info.name));
    if (module.empty()) continue;
    tensors.push_back({{Lora::kFilePrefix + (info.name.ends_with(Lora::kSaved) ? module + ".weight" : info.name),
                        info.dtype, info.shape},
                       {info.name}});
  }
  return tensors;
}

Merge::Merge(const Lora& lora, const HfFolder& base, const std::vector<TensorInfo>& all,
             const std::function<at::ScalarType(const std::string&)>& dtype_of) {
  // For each module, the parameters that the adapter has for it: a trained copy, or A and B in that order.
  std::map<std::string, std::set<std::string>> additions;
  for (const TensorInfo& info : all) {
    if (!Lora::ModuleOf(info.name).empty())
      additions[absl::StrCat(Lora::ModuleOf(info.name), ".weight")].insert(info.name);
  }
  const auto add = [&](const std::string& name, const ParameterSpec& original) {
    const at::ScalarType dtype = dtype_of(original.name);
    Export::Tensor& tensor = tensors_.emplace_back(TensorInfo{name, dtype, original.shape});
    const std::set<std::string>& own = additions[name];
    if (own.size() != 1) tensor.sources = {original.name};
    tensor.sources.insert(tensor.sources.end(), own.begin(), own.end());
    if (own.size() != 2) return;
    tensor.make = [lora, dtype, a = *own.begin(), rounding = rounding_](const std::vector<at::Tensor>& parts) {
      const at::Tensor change = lora.Change(a, parts[1], parts[2]);
      at::Tensor merged = parts[0].to(at::kFloat).add(change);
      const auto sample = [](const at::Tensor& whole) {
        return whole.slice(0, 0, whole.size(0), 1 + whole.size(0) / kSampledRows);
      };
      const at::Tensor kept = sample(merged).to(dtype).to(at::kFloat).sub(sample(parts[0]).to(dtype));
      rounding->change += sample(change).square().sum().item<double>();
      rounding->error += kept.sub(sample(change)).square().sum().item<double>();
      return merged;
    };
  };
  const std::string head = absl::StrCat(Lora::kHead, ".weight");
  unties_ = base.ties_head() && (additions.contains(head) || additions.contains(base.embedding_name()));
  const std::deque<Parameter> parameters = base.model().Parameters(std::nullopt);
  std::set<std::string> added;
  for (const Parameter& parameter : parameters) {
    if (added.insert(parameter.spec.name).second) add(parameter.spec.name, parameter.spec);
  }
  if (unties_) add(head, parameters.front().spec);
}

std::optional<std::string> Merge::Warning() const {
  const double error = std::sqrt(rounding_->error / rounding_->change);
  if (!std::isfinite(error) || error <= kTolerableError) return std::nullopt;
  return absl::StrFormat(
      "rounding the merged weights to 16 bits has changed what the adapter adds by %.0f%%, so the model may be worse "
      "than with the adapter; export the adapter alone, or merge in fp32 (model.export_dtype, or --dtype)",
      100 * error);
}

}  // namespace sluice
