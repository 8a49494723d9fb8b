// Rotary position embedding with the query and key norms. A few neighbouring lanes share each head.

#ifndef SLUICE_NN_KERNELS_CUDA_ROPE_CUH_
#define SLUICE_NN_KERNELS_CUDA_ROPE_CUH_

#include "sluice/nn/kernels/cuda/device.cuh"

namespace sluice::kernels::cuda {

// The grid is (any number of blocks, the three parts). With kNorms, a part's `weight_gradient` is set, not added to,
// and has a row for each warp of the grid's first dimension.
template <typename T, bool kBackward, bool kNorms>
SLUICE_DEVICE void RotateHeads(const Rope& args) {
  const Rope::Part& part = args.parts[blockIdx.y];
  const bool has_norm = kNorms && part.norm_weight != nullptr;
  const int lanes = LanesPerHead(args.head_dim);
  const int64_t half = args.head_dim / 2;
  const int64_t column = threadIdx.x % lanes * kPack;
  // Where this lane's two packs lie in a head. The lanes past the rotated elements share the rest.
  const int64_t rotated = args.rotary_dim / 2;
  const int64_t places[2] = {column < rotated ? column : rotated + column,
                             column + (column < rotated ? rotated : half)};
  const int64_t heads_in_block = blockDim.x / lanes;
  const int64_t total = args.tokens * part.heads;
  Floats of_weight[2];
  // All lanes take every turn, since they shuffle.
  for (int64_t first = blockIdx.x * heads_in_block; first < total; first += gridDim.x * heads_in_block) {
    const int64_t index = first + threadIdx.x / lanes;
    const int64_t count = index < total ? half - column : 0;
    const int64_t token = index / part.heads;
    const int64_t offset = (index - token * part.heads) * args.head_dim;

    Pack<T> x[2];
    Pack<T> outer[2];
    Floats weight[2];
    SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
      const int64_t at = offset + places[side];
      if (!kBackward || has_norm) x[side] = Pack<T>::Load(part.input, token * part.input_stride + at, count);
      if (kBackward) outer[side] = Pack<T>::Load(part.output_gradient, token * part.gradient_stride + at, count);
      if (!has_norm) continue;
      weight[side] = Floats::Load(part.norm_weight, places[side], count);
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) weight[side].Set(i, weight[side][i] + args.weight_offset);
    }
    float rstd = 1;
    if (has_norm) {
      float squares = 0;
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
      rstd = rsqrtf(WarpReduce<Plus>(squares, 1, lanes) / static_cast<float>(args.head_dim) + args.epsilon);
    }

    float values[2][kPack];
    SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) values[side][i] = kBackward  ? outer[side][i]
                                                                      : has_norm ? x[side][i] * rstd * weight[side][i]
                                                                                 : x[side][i];
    }
    if (part.table != nullptr && count > 0 && column < rotated) {
      const int64_t position = args.positions != nullptr ? args.positions[token] : token % args.length;
      const Floats cosines = Floats::Load(part.table, position * args.head_dim + column, count);
      const Floats sines = Floats::Load(part.table, position * args.head_dim + half + column, count);
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        // The gradient of a rotation is the rotation back.
        const float sine = kBackward ? -sines[i] : sines[i];
        const float lower = values[0][i];
        values[0][i] = lower * cosines[i] - values[1][i] * sine;
        values[1][i] = values[1][i] * cosines[i] + lower * sine;
      }
    }
    if (kBackward && has_norm) {
      float along = 0;
      SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
        SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
          const float normalised = x[side][i] * rstd;
          if (count > 0) of_weight[side].Set(i, of_weight[side][i] + values[side][i] * normalised);
          values[side][i] *= weight[side][i];
          along += values[side][i] * normalised;
        }
      }
      along = WarpReduce<Plus>(along, 1, lanes) / static_cast<float>(args.head_dim);
      SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
        SLUICE_UNROLL for (int i = 0; i < kPack; ++i) values[side][i] =
            (values[side][i] - x[side][i] * rstd * along) * rstd;
      }
    }
    SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
      Pack<T> result;
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) result.Set(i, values[side][i]);
      result.Store(part.result, token * part.result_stride + offset + places[side], count);
    }
  }

  if (!kBackward || !kNorms || part.weight_gradient == nullptr) return;
  const int64_t warp = (static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  SLUICE_UNROLL for (int side = 0; side < 2; ++side) {
    SLUICE_UNROLL for (int i = 0; i < kPack; ++i) of_weight[side].Set(i, WarpReduce<Plus>(of_weight[side][i], lanes));
    if (threadIdx.x % kWarp < lanes)
      of_weight[side].Store(part.weight_gradient, warp * args.head_dim + places[side], half - column);
  }
}

// These are four kernels so that those without norms, which need far fewer registers, can run more threads at once.
SLUICE_KERNEL(sluice_rope_forward, Rope, kRopeThreads) {
  WithType(args.dtype, [&]<typename T>(T) { RotateHeads<T, false, false>(args); });
}

SLUICE_KERNEL(sluice_rope_backward, Rope, kRopeThreads) {
  WithType(args.dtype, [&]<typename T>(T) { RotateHeads<T, true, false>(args); });
}

SLUICE_KERNEL(sluice_qk_norm_rope_forward, Rope, kRopeThreads) {
  WithType(args.dtype, [&]<typename T>(T) { RotateHeads<T, false, true>(args); });
}

SLUICE_KERNEL(sluice_qk_norm_rope_backward, Rope, kRopeThreads) {
  WithType(args.dtype, [&]<typename T>(T) { RotateHeads<T, true, true>(args); });
}

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_ROPE_CUH_
