// The AVX512-BF16 dot-product instruction multiplies pairs of bf16 values that are neighbours along the inner
// dimension. Both operands are packed into such pairs, and a pair is then moved about as if it were a float.

// The SSE2 target is far slower than Gemm(), and exists so that this file can be tested on any processor.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS ~(HWY_SSE2 | HWY_AVX3_ZEN4)

#include "sluice/nn/kernels/cpu/gemm_bf16.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "hwy/aligned_allocator.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/gemm_bf16.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/packing-inl.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = 4;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
// The most bf16 pairs that one tile accumulates. The inner dimension is split evenly into chunks of at most this size,
// so changing it changes the result's bits.
constexpr int64_t kMaxPairs = 512;
// The row stride of a packed block of `a`. An odd number of cache lines spreads the rows over all sets of the cache.
constexpr int64_t kRowStride = kMaxPairs + kLineFloats;
// A block of `a` stays in the second-level cache. Its rows are a whole number of tiles of any shape.
constexpr int64_t kBlockPairs = 144 * 1024;
constexpr int64_t kRowMultiple = 12;
constexpr int64_t kMaxBlockRows = 64 * kRowMultiple;
// Bounds the buffer of fp32 partial sums that a bf16 result needs between chunks of the inner dimension.
constexpr int64_t kMaxBlockColumns = 2048;

constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
constexpr hn::RebindToUnsigned<hn::ScalableTag<float>> kWords;
constexpr hn::Rebind<hwy::bfloat16_t, hn::ScalableTag<float>> kNarrow;

// Up to a vector of 16-bit values, each in the lower half of a lane.
HWY_INLINE auto LoadHalves(const uint16_t* from, int64_t count) {
  return hn::PromoteTo(kWords, count >= kLanes ? hn::LoadU(kHalves, from) : hn::LoadN(kHalves, from, count));
}

// Packs `count` runs of `depth` values that lie along the inner dimension into `to` [count, pairs].
void CopyPairs(const Operand& from, int64_t count, int64_t depth, float* to) {
  for (int64_t i = 0; i < count; ++i, to += kRowStride) {
    to[(depth - 1) / 2] = 0;
    std::memcpy(to, static_cast<const uint16_t*>(from.data) + i * from.stride, depth * sizeof(uint16_t));
  }
}

// Packs `depth` runs of `count` values that lie across the inner dimension into `to` [pairs, kPanelColumns].
void InterleavePairs(const Operand& from, int64_t count, int64_t depth, float* to) {
  const int64_t stride = from.stride;
  const auto* even = static_cast<const uint16_t*>(from.data);
  for (int64_t k = 0; k < depth; k += 2, even += 2 * stride, to += kPanelColumns) {
    for (int64_t j = 0; j < count; j += kLanes) {
      const auto odd = k + 1 < depth ? LoadHalves(even + stride + j, count - j) : hn::Zero(kWords);
      hn::Store(hn::BitCast(kTag, LoadHalves(even + j, count - j) | hn::ShiftLeft<16>(odd)), kTag, to + j);
    }
  }
}

struct Scratch {
  // [rows, kRowStride]
  const hwy::AlignedFreeUniquePtr<float[]> block = hwy::AllocateAligned<float>(kMaxBlockRows * kRowStride);
  // [pairs, kPanelColumns]
  const hwy::AlignedFreeUniquePtr<float[]> panel = hwy::AllocateAligned<float>(kMaxPairs * kPanelColumns);
  // Staging memory for data that is about to be transposed into `block` or `panel`.
  const hwy::AlignedFreeUniquePtr<float[]> staging = hwy::AllocateAligned<float>(kRowStride * kPanelColumns);
  std::vector<float> partial_sums;
};

void PackBlock(const Operand& a, int64_t rows, int64_t depth, const Scratch& scratch) {
  const int64_t pairs = CeilDiv(depth, 2);
  float* const block = scratch.block.get();
  if (!a.transposed) CopyPairs(a, rows, depth, block);
  for (int64_t row = 0; a.transposed && row < rows; row += kPanelColumns) {
    const int64_t count = std::min(kPanelColumns, rows - row);
    InterleavePairs(a.From(row, 0), count, depth, scratch.staging.get());
    Transpose(scratch.staging.get(), kPanelColumns, pairs, count, block + row * kRowStride, kRowStride);
  }
  for (int64_t row = rows; row % kRowMultiple != 0; ++row) std::fill_n(block + row * kRowStride, pairs, 0);
}

void PackPanel(const Operand& b, int64_t depth, int64_t columns, const Scratch& scratch) {
  if (!b.transposed) return InterleavePairs(b, columns, depth, scratch.panel.get());
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t count = std::min(kLanes, columns - column);
    CopyPairs(b.From(0, column), count, depth, scratch.staging.get());
    Transpose(scratch.staging.get(), kRowStride, count, CeilDiv(depth, 2), scratch.panel.get() + column, kPanelColumns);
  }
}

HWY_INLINE Vector AddDot(Vector a, Vector b, Vector sum) {
  const hn::Repartition<hwy::bfloat16_t, hn::ScalableTag<float>> values;
  Vector odd = hn::Zero(kTag);
  const Vector even = hn::ReorderWidenMulAccumulate(kTag, hn::BitCast(values, a), hn::BitCast(values, b), sum, odd);
  return hn::RearrangeToOddPlusEven(even, odd);
}

HWY_INLINE Vector Read(const Operand& matrix, int64_t row, int64_t column, int64_t count) {
  const int64_t index = row * matrix.stride + column;
  if (matrix.dtype == DType::kFloat) return Load(static_cast<const float*>(matrix.data) + index, count);
  return hn::BitCast(kTag, hn::ShiftLeft<16>(LoadHalves(static_cast<const uint16_t*>(matrix.data) + index, count)));
}

HWY_INLINE void Write(Vector vector, const Operand& matrix, int64_t row, int64_t column, int64_t count) {
  const int64_t index = row * matrix.stride + column;
  void* const data = const_cast<void*>(matrix.data);
  if (matrix.dtype == DType::kFloat) return Store(vector, static_cast<float*>(data) + index, count);
  const auto rounded = hn::BitCast(kHalves, hn::DemoteTo(kNarrow, vector));
  if (count >= kLanes) return hn::StoreU(rounded, kHalves, static_cast<uint16_t*>(data) + index);
  hn::StoreN(rounded, kHalves, static_cast<uint16_t*>(data) + index, count);
}

// The sizes and the destination of the matmul of a packed block with a packed panel.
struct Strip {
  int64_t rows;
  int64_t columns;
  int64_t pairs;
  Operand out;
  Operand added;
  float scale;
};

// Multiplies the packed block by the packed panel. The prefetches are spread through the arithmetic, which a burst of
// them would stall.
template <int kVectors>
HWY_NOINLINE void MultiplyStrip(const Strip strip, const Scratch& scratch, Prefetcher next) {
  // Fewer than 12 accumulators would leave the multipliers waiting for their own results.
  constexpr int kRows = kVectors > 2 ? 6 : 12;
  constexpr int64_t kStretch = 16;
  const int64_t stretches = CeilDiv(strip.pairs, kStretch);
  const int64_t lines_per_stretch = CeilDiv(next.lines(), CeilDiv(strip.rows, kRows) * stretches);
  const int64_t out_bytes = strip.columns * SizeOf(strip.out.dtype);
  for (int64_t row = 0; row < strip.rows; row += kRows) {
    Vector sums[kRows][kVectors];
    SLUICE_UNROLL for (auto& line : sums) { SLUICE_UNROLL for (Vector& sum : line) sum = hn::Zero(kTag); }
    const float* a = scratch.block.get() + row * kRowStride;
    const float* const last = a + strip.pairs;
    const float* panel = scratch.panel.get();
    for (int64_t stretch = 0; a != last; ++stretch) {
      if (stretch < kRows) PrefetchForWriting(strip.out.From(row + stretch, 0).data, out_bytes);
      for (int64_t i = 0; i < lines_per_stretch; ++i) next.Line();
#pragma GCC unroll 2
      for (const float* const end = std::min(a + kStretch, last); a != end; ++a, panel += kPanelColumns) {
        Vector b[kVectors];
        SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) b[j] = hn::Load(kTag, panel + j * kLanes);
        SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
          const Vector factor = Splat(a[i * kRowStride]);
          SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = AddDot(factor, b[j], sums[i][j]);
        }
      }
    }
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      if (row + i >= strip.rows) break;
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
        const int64_t count = j + 1 < kVectors ? kLanes : strip.columns - j * kLanes;
        const Vector base =
            strip.added.data == nullptr ? hn::Zero(kTag) : Read(strip.added, row + i, j * kLanes, count);
        Write(hn::MulAdd(sums[i][j], Splat(strip.scale), base), strip.out, row + i, j * kLanes, count);
      }
    }
  }
}

// Runs a matmul whose rows fit one block, `depth` values of the inner dimension at a time.
void MultiplyBlock(const GemmBf16Args& p, int64_t depth, Scratch& scratch) {
  Operand sums = p.out;
  if (p.out.dtype != DType::kFloat && depth < p.inner) {
    scratch.partial_sums.resize(std::max<size_t>(scratch.partial_sums.size(), p.rows * p.columns));
    sums = {scratch.partial_sums.data(), p.columns};
  }
  for (int64_t k = 0; k < p.inner; k += depth) {
    const int64_t here = std::min(depth, p.inner - k);
    const bool ends = k + here == p.inner;
    PackBlock(p.a.From(0, k), p.rows, here, scratch);
    for (int64_t column = 0; column < p.columns; column += kPanelColumns) {
      const int64_t columns = std::min(kPanelColumns, p.columns - column);
      PackPanel(p.b.From(k, column), here, columns, scratch);
      const int64_t next_k = column + columns < p.columns ? k : k + here;
      const int64_t next_column = (column + columns) % p.columns;
      const Prefetcher next(p.b.From(next_k, next_column), std::min(depth, p.inner - next_k),
                            std::min(kPanelColumns, p.columns - next_column));
      constexpr std::array kStrips = {MultiplyStrip<1>, MultiplyStrip<2>, MultiplyStrip<3>, MultiplyStrip<4>};
      kStrips[(columns - 1) / kLanes]({p.rows, columns, CeilDiv(here, 2), (ends ? p.out : sums).From(0, column),
                                       (k == 0 ? p.added : sums).From(0, column), p.scale},
                                      scratch, next);
    }
  }
}

}  // namespace

// Highway chooses its Zen 4 target only on AMD's processors.
bool HasDotInstruction() { return HWY_NATIVE_DOT_BF16 != 0; }

void MultiplyBf16(const GemmBf16Args& p) {
  thread_local Scratch scratch;
  const int64_t pairs = EvenChunk(CeilDiv(p.inner, 2), kMaxPairs, kLanes);
  const int64_t most_rows = std::min(kMaxBlockRows, kBlockPairs / pairs / kRowMultiple * kRowMultiple);
  const int64_t rows = EvenChunk(p.rows, most_rows, kRowMultiple);
  const int64_t columns = 2 * pairs < p.inner ? kMaxBlockColumns : p.columns;
  for (int64_t row = 0; row < p.rows; row += rows) {
    for (int64_t column = 0; column < p.columns; column += columns) {
      MultiplyBlock({std::min(rows, p.rows - row), std::min(columns, p.columns - column), p.inner, p.a.From(row, 0),
                     p.b.From(0, column), p.out.From(row, column), p.added.From(row, column), p.scale},
                    2 * pairs, scratch);
    }
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(HasDotInstruction);
HWY_EXPORT(MultiplyBf16);

bool HasFastBf16Gemm() { return HWY_DYNAMIC_DISPATCH(HasDotInstruction)(); }

void GemmBf16(const GemmBf16Args& product) { HWY_DYNAMIC_DISPATCH(MultiplyBf16)(product); }

}  // namespace sluice::kernels::cpu
#endif
