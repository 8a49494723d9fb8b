// Samples tokens from a model in this process alone, with no session.

#ifndef SLUICE_MODELS_DECODER_H_
#define SLUICE_MODELS_DECODER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "sluice/nn/layer.h"

namespace sluice {

struct Sampling {
  // 0 takes the likeliest.
  double temperature = 0.7;
  // Only the likeliest tokens that make up this share are drawn from.
  double top_p = 0.95;
};

class Decoder {
 public:
  // `load` fills a parameter by its name. This and Next() may throw.
  Decoder(const Model& model, at::Device device,
          const std::function<void(const std::string& name, const at::Tensor& destination)>& load);

  // Takes tokens that follow those so far, and draws the one after them.
  int32_t Next(std::span<const int32_t> tokens, const Sampling& sampling, const at::Generator& generator);

 private:
  const at::Device device_;
  std::deque<Parameter> parameters_;
  std::vector<std::pair<Layer, Decoding>> layers_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_H_
