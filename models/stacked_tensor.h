// Describes a tensor of a weight file that holds several parameters, such as a matrix of every expert of a layer.

#ifndef SLUICE_MODELS_STACKED_TENSOR_H_
#define SLUICE_MODELS_STACKED_TENSOR_H_

#include <cstdint>
#include <string>
#include <vector>

namespace sluice {

struct StackedTensor {
  std::string name;
  std::vector<int64_t> shape;
  // The parameters that lie in it end to end. They are matrices of one shape, with the tensor's last dimension.
  std::vector<std::string> parts;
  // Whether an export has this tensor in place of the parts.
  bool exported = false;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_STACKED_TENSOR_H_
