#include "sluice/nn/parameter.h"

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/empty.h"
#include "sluice/base/hash.h"

namespace sluice {

Initializer Constant(double value) {
  return [value](at::Tensor& tensor, const at::Generator&) { tensor.fill_(value); };
}

Initializer Normal(double deviation) {
  return [deviation](at::Tensor& tensor, const at::Generator& generator) { tensor.normal_(0, deviation, generator); };
}

int ExpertIndex::Holder(int ranks) const {
  int rank = 0;
  while (rank + 1 < ranks && EvenPart(count, ranks, rank).end <= index) ++rank;
  return rank;
}

void Parameter::Bind(const at::Tensor& memory) {
  if (value.defined()) {
    value.mutable_grad().reset();
    value.set_data(memory);
  } else {
    value = memory.variable_data();
  }
  value.requires_grad_(spec.trainable);
}

void Parameter::GiveBack() {
  if (!original.defined()) return;
  Bind(original);
  value.requires_grad_(original.requires_grad());
}

const at::Tensor& Parameter::ValueIn(at::ScalarType precision) const {
  if (precision == at::kFloat || value.scalar_type() != at::kFloat) return value;
  if (!rounded.defined()) rounded = value.detach().to(precision);
  return rounded;
}

at::Tensor Parameter::InitialValue(uint64_t seed) const {
  if (original.defined()) return original.detach();
  at::Tensor tensor = at::empty(spec.shape, spec.dtype);
  spec.initializer(tensor, at::detail::createCPUGenerator(HashText(seed, spec.name)));
  return tensor;
}

void Parameter::MarkReached() const {
  if (gradient.defined()) gradient.unsafeGetTensorImpl()->bump_version();
}

}  // namespace sluice
