// SwiGLU, GeGLU and GELU, each with an optional bias.

#ifndef SLUICE_NN_KERNELS_CUDA_ACTIVATION_CUH_
#define SLUICE_NN_KERNELS_CUDA_ACTIVATION_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

struct Sigmoid {
  float value;
  float slope;
};

// Its exponential cannot overflow, and neither tail loses digits.
SLUICE_DEVICE Sigmoid SigmoidOf(float x) {
  const float small = __expf(-fabsf(x));
  const float upper = __fdividef(1, 1 + small);
  const float lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

// Handles the pack at `column` of row blockIdx.x. In the backward pass, returns its share of the gradient of `factor`.
template <typename T, Activation::Kind kKind>
SLUICE_DEVICE float Activate(const Activation& args, int64_t column, float factor = 1) {
  constexpr bool kGated = kKind != Activation::Kind::kGelu;
  constexpr bool kSilu = kKind == Activation::Kind::kSwiGlu;
  const int64_t count = args.width - column;
  const int64_t in = blockIdx.x * args.input_width() + column;
  const int64_t out = blockIdx.x * args.width + column;
  const bool backward = args.output_gradient != nullptr;
  const int64_t biases = args.bias != nullptr ? count : 0;
  const Pack<T> first = Pack<T>::Load(args.input, in, count);
  const Pack<T> second = Pack<T>::Load(args.input, in + args.width, kGated ? count : 0);
  const Pack<T> outer = Pack<T>::Load(args.output_gradient, out, backward ? count : 0);
  const Pack<T> first_bias = Pack<T>::Load(args.bias, column, biases);
  const Pack<T> second_bias = Pack<T>::Load(args.bias, column + args.width, kGated ? biases : 0);
  Pack<T> result;
  Pack<T> of_second;
  float of_factor = 0;
  SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
    const float x = first[i] + first_bias[i];
    const float up = kGated ? second[i] + second_bias[i] : 1;
    const Sigmoid gate = SigmoidOf(kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x));
    const float inner_slope = kSilu ? 1 : kGeluLinear + 3 * kGeluCubic * x * x;
    const float value = backward ? outer[i] * up * (gate.value + x * gate.slope * inner_slope) : x * gate.value * up;
    result.Set(i, value * factor);
    of_second.Set(i, outer[i] * x * gate.value * factor);
    of_factor += outer[i] * x * gate.value * up;
  }
  result.Store(args.result, backward ? in : out, count);
  if (kGated && backward) of_second.Store(args.result, in + args.width, count);
  return of_factor;
}

// The grid of these three is (rows, tiles of columns), with one pack for each thread.
SLUICE_KERNEL(sluice_swiglu, Activation, kElementwiseThreads) {
  WithType(args.dtype, [&]<typename T>(T) { Activate<T, Activation::Kind::kSwiGlu>(args, OwnColumn()); });
}

SLUICE_KERNEL(sluice_geglu, Activation, kElementwiseThreads) {
  WithType(args.dtype, [&]<typename T>(T) { Activate<T, Activation::Kind::kGeGlu>(args, OwnColumn()); });
}

SLUICE_KERNEL(sluice_gelu, Activation, kElementwiseThreads) {
  WithType(args.dtype, [&]<typename T>(T) { Activate<T, Activation::Kind::kGelu>(args, OwnColumn()); });
}

// With Activation::factors. A block handles each row.
SLUICE_KERNEL(sluice_weighted_swiglu, Activation, kElementwiseThreads) {
  float of_factor = 0;
  WithType(args.dtype, [&]<typename T>(T) {
    for (int64_t j = FirstColumn(); j < args.width; j += ColumnStride())
      of_factor += Activate<T, Activation::Kind::kSwiGlu>(args, j, args.factors[blockIdx.x]);
  });
  if (args.output_gradient == nullptr) return;
  of_factor = BlockReduce<Plus>(of_factor);
  if (threadIdx.x == 0) args.factor_gradient[blockIdx.x] = of_factor;
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_ACTIVATION_CUH_
