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

at::Tensor InitialValue(const ParameterSpec& spec, uint64_t seed) {
  at::Tensor tensor = at::empty(spec.shape, spec.dtype);
  spec.initializer(tensor, at::detail::createCPUGenerator(HashText(seed, spec.name)));
  return tensor;
}

}  // namespace sluice
