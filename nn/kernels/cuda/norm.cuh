// The residual add with RMSNorm or LayerNorm. A row is read again from the cache where it is needed twice.

#ifndef SLUICE_NN_KERNELS_CUDA_NORM_CUH_
#define SLUICE_NN_KERNELS_CUDA_NORM_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

// R is the type of the residual stream, and T that of the matmuls' operands.
template <typename R, typename T>
SLUICE_DEVICE void NormaliseRow(const NormForward& args) {
  const int64_t row = blockIdx.x;
  const int64_t start = row * args.width;
  const bool centred = args.mean != nullptr;
  float total = 0;
  for (int64_t j = FirstColumn(); j < args.width; j += ColumnStride()) {
    Pack<R> x = Pack<R>::Load(args.residual, start + j, args.width - j);
    if (args.update != nullptr) {
      const Pack<T> update = Pack<T>::Load(args.update, start + j, args.width - j);
      // The norm sees the rounded sum, as it does if a stage ends between the add and the norm.
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) x.Set(i, x[i] + update[i]);
      x.Store(args.sum, start + j, args.width - j);
    }
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) total += centred ? x[i] : x[i] * x[i];
  }
  total = BlockReduce<Plus>(total) / static_cast<float>(args.width);

  // Each thread reads back only what it has itself written.
  const void* sum = args.update != nullptr ? args.sum : args.residual;
  const float mean = centred ? total : 0;
  if (centred) {
    total = 0;
    for (int64_t j = FirstColumn(); j < args.width; j += ColumnStride()) {
      const Pack<R> x = Pack<R>::Load(sum, start + j, args.width - j);
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) total += i < args.width - j ? (x[i] - mean) * (x[i] - mean) : 0;
    }
    total = BlockReduce<Plus>(total) / static_cast<float>(args.width);
  }
  const float rstd = rsqrtf(total + args.epsilon);
  if (threadIdx.x == 0) args.rstd[row] = rstd;
  if (threadIdx.x == 0 && centred) args.mean[row] = mean;

  for (int64_t j = FirstColumn(); j < args.width; j += ColumnStride()) {
    const Pack<R> x = Pack<R>::Load(sum, start + j, args.width - j);
    const Floats weight = Floats::Load(args.weight, j, args.width - j);
    const Floats bias = Floats::Load(args.bias, j, centred ? args.width - j : 0);
    Pack<T> output;
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i)
        output.Set(i, (x[i] - mean) * rstd * (weight[i] + args.weight_offset) + bias[i]);
    output.Store(args.output, start + j, args.width - j);
  }
}

template <typename R, typename T, bool kCentred>
SLUICE_DEVICE void NormaliseRowsBackward(const NormBackward& args) {
  const int64_t column = OwnColumn();
  const int64_t count = args.width - column;
  const Floats weight = Floats::Load(args.weight, column, count);
  Floats of_weight;
  Floats of_bias;
  struct Row {
    Pack<R> x;
    Pack<T> outer;
    Pack<R> result;
    float mean = 0;
    float rstd = 0;
  };
  const auto load = [&](int64_t row) {
    const int64_t index = row * args.width + column;
    return row >= args.rows
               ? Row()
               : Row{Pack<R>::Load(args.sum, index, count), Pack<T>::Load(args.output_gradient, index, count),
                     Pack<R>::Load(args.sum_gradient, index, args.sum_gradient != nullptr ? count : 0),
                     kCentred ? args.mean[row] : 0, args.rstd[row]};
  };
  // The next row's loads are in flight while the block works on this one. LayerNorm lacks the registers for that.
  constexpr bool kPrefetch = !kCentred;
  Row next = kPrefetch ? load(blockIdx.x) : Row();
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const int64_t start = row * args.width;
    if (!kPrefetch) next = load(row);
    const Pack<R> x = next.x;
    const Pack<T> outer = next.outer;
    Pack<R> result = next.result;
    const float mean = next.mean;
    const float rstd = next.rstd;
    if (kPrefetch) next = load(row + gridDim.x);
    // The means over the row of the normalised input's gradient, and of that times the normalised input.
    float plain = 0;
    float along = 0;
    const auto add = [&](const Pack<R>& inputs, const Pack<T>& gradients, const Floats& weights) {
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        const float of_normalised = gradients[i] * (weights[i] + args.weight_offset);
        plain += of_normalised;
        along += of_normalised * ((inputs[i] - mean) * rstd);
      }
    };
    if (gridDim.y == 1) add(x, outer, weight);
    for (int64_t j = FirstColumn(); gridDim.y > 1 && j < args.width; j += ColumnStride()) {
      add(Pack<R>::Load(args.sum, start + j, args.width - j),
          Pack<T>::Load(args.output_gradient, start + j, args.width - j), Floats::Load(args.weight, j, args.width - j));
    }
    plain = kCentred ? BlockReduce<Plus>(plain) / static_cast<float>(args.width) : 0;
    along = BlockReduce<Plus>(along) / static_cast<float>(args.width);

    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
      const float normalised = (x[i] - mean) * rstd;
      result.Set(i, result[i] + (outer[i] * (weight[i] + args.weight_offset) - plain - normalised * along) * rstd);
      of_weight.Set(i, of_weight[i] + outer[i] * normalised);
      if (kCentred) of_bias.Set(i, of_bias[i] + outer[i]);
    }
    result.Store(args.input_gradient, start + column, count);
  }
  if (args.weight_gradient != nullptr) of_weight.Store(args.weight_gradient, blockIdx.x * args.width + column, count);
  if (kCentred && args.bias_gradient != nullptr)
    of_bias.Store(args.bias_gradient, blockIdx.x * args.width + column, count);
}

// Calls `body` with objects of the types R and T.
template <typename Args, typename Body>
SLUICE_DEVICE void WithNormTypes(const Args& args, const Body& body) {
  WithType(args.dtype,
           [&](auto type) { args.residual_dtype == args.dtype ? body(type, type) : body(Float32(), type); });
}

// A block for each row.
SLUICE_KERNEL(sluice_norm_forward, NormForward, kNormThreads) {
  WithNormTypes(args, [&]<typename R, typename T>(R, T) { NormaliseRow<R, T>(args); });
}

// Both backward kernels have a grid of (groups of rows, tiles of columns). `weight_gradient` and `bias_gradient` are
// set, not added to, and have a row for each group.
SLUICE_KERNEL(sluice_rms_norm_backward, NormBackward, kNormThreads) {
  WithNormTypes(args, [&]<typename R, typename T>(R, T) { NormaliseRowsBackward<R, T, false>(args); });
}

SLUICE_KERNEL(sluice_layer_norm_backward, NormBackward, kNormThreads) {
  WithNormTypes(args, [&]<typename R, typename T>(R, T) { NormaliseRowsBackward<R, T, true>(args); });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_NORM_CUH_
