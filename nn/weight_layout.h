// The order of the two dimensions of a linear layer's weight.

#ifndef SLUICE_NN_WEIGHT_LAYOUT_H_
#define SLUICE_NN_WEIGHT_LAYOUT_H_

#include <cstdint>

namespace sluice {

enum class WeightLayout : uint8_t {
  kOutIn,  // As in torch::nn::Linear.
  kInOut,  // As in GPT-2's files.
};

}  // namespace sluice

#endif  // SLUICE_NN_WEIGHT_LAYOUT_H_
