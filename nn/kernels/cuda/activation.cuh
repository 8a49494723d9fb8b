// SwiGLU and GELU, each with an optional bias. The grid is (rows, tiles of columns), with one pack for each thread.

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

template <typename T, bool kGated>
SLUICE_DEVICE void Activate(const Activation& args) {
  const int64_t column = OwnColumn();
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
  SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
    const float x = first[i] + first_bias[i];
    const float up = kGated ? second[i] + second_bias[i] : 1;
    const Sigmoid gate = SigmoidOf(kGated ? x : x * (kGeluLinear + kGeluCubic * x * x));
    const float inner_slope = kGated ? 1 : kGeluLinear + 3 * kGeluCubic * x * x;
    result.Set(i, backward ? outer[i] * up * (gate.value + x * gate.slope * inner_slope) : x * gate.value * up);
    of_second.Set(i, outer[i] * x * gate.value);
  }
  result.Store(args.result, backward ? in : out, count);
  if (kGated && backward) of_second.Store(args.result, in + args.width, count);
}

SLUICE_KERNEL(sluice_swiglu, Activation, kElementwiseThreads) {
  WithType(args.dtype, [&]<typename T>(T) { Activate<T, true>(args); });
}

SLUICE_KERNEL(sluice_gelu, Activation, kElementwiseThreads) {
  WithType(args.dtype, [&]<typename T>(T) { Activate<T, false>(args); });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_ACTIVATION_CUH_
