// Packing and prefetching of operands for the CPU matmuls. Highway includes this file once for each target, so its
// include guard toggles.
#if defined(SLUICE_NN_KERNELS_CPU_PACKING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_NN_KERNELS_CPU_PACKING_INL_H_
#undef SLUICE_NN_KERNELS_CPU_PACKING_INL_H_
#else
#define SLUICE_NN_KERNELS_CPU_PACKING_INL_H_
#endif

#include <cstdint>

#include "sluice/nn/kernels/cpu/operand.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kLineFloats = 16;
inline constexpr int64_t kLineBytes = kLineFloats * sizeof(float);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size, a multiple of `unit`, that cuts a positive `total` most evenly into the fewest parts of at most `most`.
// `most` is a multiple of `unit` too.
inline int64_t EvenChunk(int64_t total, int64_t most, int64_t unit) {
  return CeilDiv(total, CeilDiv(total, most) * unit) * unit;
}

// Loads four floats from every fourth row, one row into each 128-bit block. That is cheaper than shuffling them there.
template <int kBlock = kLanes / 4 - 1>
HWY_INLINE Vector LoadBlocks(const float* from, int64_t stride) {
  const auto block = hn::LoadU(hn::FixedTag<float, 4>(), from + 4 * kBlock * stride);
  if constexpr (kBlock == 0) {
    return hn::ResizeBitCast(kTag, block);
  } else {
    return hn::InsertBlock<kBlock>(LoadBlocks<kBlock - 1>(from, stride), block);
  }
}

// Transposes a strip of kLanes rows and four columns.
HWY_INLINE void TransposeStrip(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vector strip[4];
  SLUICE_UNROLL for (int i = 0; i < 4; ++i) strip[i] = LoadBlocks(from + i * from_stride, from_stride);
  SLUICE_UNROLL for (int round = 0; round < 2; ++round) {
    const Vector mixed[] = {
        hn::InterleaveLower(kTag, strip[0], strip[2]), hn::InterleaveUpper(kTag, strip[0], strip[2]),
        hn::InterleaveLower(kTag, strip[1], strip[3]), hn::InterleaveUpper(kTag, strip[1], strip[3])};
    SLUICE_UNROLL for (int i = 0; i < 4; ++i) strip[i] = mixed[i];
  }
  SLUICE_UNROLL for (int i = 0; i < 4; ++i) hn::StoreU(strip[i], kTag, to + i * to_stride);
}

// Writes the transpose of `from` [rows, columns] to `to`, which has room for whole vectors. The excess is zero.
inline void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    int64_t column = 0;
    for (; row + kLanes <= rows && column + 4 <= columns; column += 4)
      TransposeStrip(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
    for (; column < columns; ++column) {
      for (int64_t i = row; i < row + kLanes; ++i)
        to[column * to_stride + i] = i < rows ? from[i * from_stride + column] : 0;
    }
  }
}

// Prefetches `bytes` bytes at `run`. The last byte is prefetched separately, since `run` need not start a cache line.
HWY_INLINE void PrefetchForWriting(const void* run, int64_t bytes) {
  const auto* const first = static_cast<const char*>(run);
  for (int64_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i, 1);
  __builtin_prefetch(first + bytes - 1, 1);
}

// Prefetches the next panel a cache line at a time while the current panel is in use, since weights come from main
// memory.
class Prefetcher {
 public:
  Prefetcher(const Operand& b, int64_t depth, int64_t columns)
      : run_(static_cast<const char*>(b.data)),
        stride_(b.stride * SizeOf(b.dtype)),
        runs_(b.transposed ? columns : depth),
        length_((b.transposed ? depth : columns) * SizeOf(b.dtype)) {}

  int64_t lines() const { return runs_ * ((length_ + kLineBytes - 1) / kLineBytes); }

  HWY_INLINE void Line() {
    if (runs_ == 0) return;
    __builtin_prefetch(run_ + next_, 0, 2);
    next_ += kLineBytes;
    if (next_ < length_) return;
    next_ = 0;
    run_ += stride_;
    --runs_;
  }

 private:
  // The stride and the length are in bytes.
  const char* run_;
  int64_t stride_;
  int64_t runs_;
  int64_t length_;
  int64_t next_ = 0;
};

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
