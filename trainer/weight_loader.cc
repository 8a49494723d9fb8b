#include "sluice/trainer/weight_loader.h"

#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

class Loader {
 public:
  Loader(std::shared_ptr<const HfFolder> base, std::optional<Adapter> start, uint64_t seed)
      : base_(std::move(base)), start_(std::move(start)), seed_(seed) {}

  absl::Status Load(const ParameterInfo& info, const at::Tensor& destination) {
    const HfWeights& weights = *base_->weights();
    const std::string module(Lora::ModuleOf(info.name));
    if (info.dtype == at::kByte || info.name.ends_with(Lora::kAbsmax)) return LoadQuantized(info, destination);
    if (module.empty()) return weights.CopyTo(info.name, destination);
    if (start_) return start_->CopyTo(info.name, destination);
    // A copy that is trained in full starts as its original.
    if (info.name.ends_with(Lora::kSaved))
      return weights.CopyTo(base_->ties_head() ? base_->embedding_name() : module + ".weight", destination);
    destination.copy_(info.FirstLocal()->InitialValue(seed_));
    return absl::OkStatus();
  }

 private:
  absl::Status LoadQuantized(const ParameterInfo& info, const at::Tensor& destination) {
    if (std::exchange(next_name_, {}) == info.name) {
      destination.copy_(std::exchange(next_absmax_, {}));
      return absl::OkStatus();
    }
    const std::string name(absl::StripSuffix(info.name, Lora::kAbsmax));
    SLUICE_ASSIGN_OR_RETURN(const Nf4Matrix matrix,
                            base_->weights()->ReadQuantized(name, base_->source_shapes().at(name)));
    destination.copy_(name == info.name ? matrix.codes : matrix.absmax);
    next_name_ = name + Lora::kAbsmax;
    next_absmax_ = matrix.absmax;
    return absl::OkStatus();
  }

  const std::shared_ptr<const HfFolder> base_;
  const std::optional<Adapter> start_;
  const uint64_t seed_;
  // The absolute maxima of the weight that was quantized last, which are usually asked for next.
  std::string next_name_;
  at::Tensor next_absmax_;
};

}  // namespace

ParameterLoader WeightLoader(std::shared_ptr<const HfFolder> base, const std::optional<Adapter>& start, uint64_t seed) {
  return std::bind_front(&Loader::Load, std::make_shared<Loader>(std::move(base), start, seed));
}

}  // namespace sluice
