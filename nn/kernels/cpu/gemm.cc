#include "sluice/nn/kernels/cpu/gemm.h"

#include <algorithm>
#include <utility>

#include "hwy/aligned_allocator.h"
#include "sluice/nn/kernels/cpu/elementwise.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/gemm.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/packing-inl.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of the 16 that narrower targets have.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelColumns = kTileVectors * kLanes;
// The size of a panel of `b` along the inner dimension. Each panel's partial sum is rounded on its own, so changing
// this size changes the result's bits.
constexpr int64_t kDepth = 256;
// A block of `a` stays in the second-level cache, which processors with narrower vectors have less of.
constexpr int64_t kBlockDepth = kLanes == 16 ? 2 * kDepth : kDepth;
constexpr int64_t kBlockFloats = (kLanes == 16 ? 144 : 72) * 1024;
// Padding between the rows of a copied block, so that they do not all fall into one set of the cache.
constexpr int64_t kPadding = kLineFloats;

// Copies `from` [rows, columns] to `to`, which has room for whole vectors. The excess is zero.
void Copy(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < columns; j += kLanes)
      hn::StoreU(Load(from + row * from_stride + j, columns - j), kTag, to + row * to_stride + j);
  }
}

// Casts a panel of a bf16 or fp16 operand to fp32 and packs it, in the layout that Transpose() and Copy() give fp32.
void PackNarrow(const Operand& b, int64_t depth, int64_t columns, float* panel) {
  const auto* from = static_cast<const uint16_t*>(b.data);
  if (!b.transposed) {
    for (int64_t k = 0; k < depth; ++k, panel += kPanelColumns) {
      CastToFloat(b.dtype, from + k * b.stride, columns, panel);
      std::fill(panel + columns, panel + kPanelColumns, 0.0F);
    }
    return;
  }
  float wide[kLanes * kDepth];
  for (int64_t first = 0; first < columns; first += kLanes) {
    const int64_t count = std::min(kLanes, columns - first);
    for (int64_t j = 0; j < count; ++j) CastToFloat(b.dtype, from + (first + j) * b.stride, depth, wide + j * kDepth);
    Transpose(wide, kDepth, count, depth, panel + first, kPanelColumns);
  }
}

struct Tile {
  const float* a;
  int64_t a_stride;
  // The panel of `b`, in rows of kPanelColumns.
  float* panel;
  int64_t depth;
  int64_t columns;
  float* out;
  int64_t out_stride;
  // What the matmul's result is added to, or null. A bias has a stride of 0.
  const float* base;
  int64_t base_stride;
};

// The accumulators of one output tile.
template <int kRows, int kVectors>
class Sums {
 public:
  HWY_INLINE Sums() {
    SLUICE_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums_[i / kVectors][i % kVectors] = hn::Zero(kTag);
  }

  // Accumulates the outer product of a column of `a` and a row of `b`. The row is also stored in `copy`, if not null.
  HWY_INLINE void Add(const float* a, int64_t a_stride, const float* b, float* copy = nullptr) {
    Vector row[kVectors];
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
      row[j] = hn::LoadU(kTag, b + j * kLanes);
      if (copy != nullptr) hn::Store(row[j], kTag, copy + j * kLanes);
    }
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vector factor = Splat(a[i * a_stride]);
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) sums_[i][j] = hn::MulAdd(factor, row[j], sums_[i][j]);
    }
  }

  // Stores the accumulators, plus `tile.base` if `based`, and advances `tile` to the tile below. `last` is the number
  // of columns in the last vector.
  HWY_INLINE void Write(Tile& tile, bool based, int64_t last) {
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i, tile.out += tile.out_stride, tile.base += tile.base_stride) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
        const int64_t count = j + 1 < kVectors ? kLanes : last;
        if (based) sums_[i][j] += Load(tile.base + j * kLanes, count);
        Store(sums_[i][j], tile.out + j * kLanes, count);
      }
    }
    tile.a += kRows * tile.a_stride;
  }

 private:
  Vector sums_[kRows][kVectors];
};

HWY_INLINE void PrefetchResult(const float* row, int64_t columns) {
  PrefetchForWriting(row, columns * int64_t{sizeof(float)});
}

// The micro-kernel for one tile. If inlined, it would share 16 registers with its caller's constants and spill an
// accumulator. With `kPacks` it packs the panel from `source` as it goes, which hides the copy behind the arithmetic.
template <int kRows, int kVectors, bool kPacks = false>
HWY_NOINLINE void MultiplyTile(const Tile& given, const float* source = nullptr, int64_t source_stride = 0) {
  // Copied, since a vector store could change anything as far as the compiler knows.
  Tile tile = given;
  Sums<kRows, kVectors> sums;
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) PrefetchResult(tile.out + i * tile.out_stride, kVectors * kLanes);
  float* panel = tile.panel;
  for (const float *a = tile.a, *end = a + tile.depth; a < end; ++a, panel += kPanelColumns, source += source_stride)
    sums.Add(a, tile.a_stride, kPacks ? source : panel, kPacks ? panel : nullptr);
  sums.Write(tile, tile.base != nullptr, tile.columns - (kVectors - 1) * kLanes);
}

// Computes `count` whole tiles, from `given` downwards. This is the hot loop. Its prefetches are spread through the
// arithmetic, which a burst of them would stall.
template <bool kBased>
HWY_NOINLINE void MultiplyStrip(const Tile& given, int64_t count, Prefetcher next) {
  constexpr int64_t kStretch = 32;
  Tile tile = given;
  const int64_t stretches = tile.depth / kStretch;
  const int64_t extra_lines = (next.lines() + count - 1) / count - stretches;
  for (; count > 0; --count) {
    for (int64_t i = 0; i < extra_lines; ++i) next.Line();
    for (int64_t i = stretches; i < kTileRows; ++i) PrefetchResult(tile.out + i * tile.out_stride, kPanelColumns);
    Sums<kTileRows, kTileVectors> sums;
    const float* a = tile.a;
    const float* panel = tile.panel;
    for (int64_t i = 0; i < stretches; ++i) {
      if (i < kTileRows) PrefetchResult(tile.out + i * tile.out_stride, kPanelColumns);
      next.Line();
#pragma GCC unroll 2
      for (const float* end = a + kStretch; a != end; ++a, panel += kPanelColumns) sums.Add(a, tile.a_stride, panel);
    }
    for (; a != tile.a + tile.depth; ++a, panel += kPanelColumns) sums.Add(a, tile.a_stride, panel);
    sums.Write(tile, kBased, kLanes);
  }
}

template <int kRows = kTileRows, int kVectors = kTileVectors>
void MultiplyAnyTile(const Tile& tile, int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyAnyTile<kRows - 1, kVectors>(tile, rows);
  }
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) return MultiplyAnyTile<kRows, kVectors - 1>(tile, rows);
  }
  MultiplyTile<kRows, kVectors>(tile);
}

// Runs a matmul whose `a` is row-major and fits the cache. If `copy` is not null, the first panel's tiles copy their
// rows of `a` there for the later panels, so that the arithmetic hides the wait for those rows.
void MultiplyBlock(GemmArgs p, float* panel, float* copy, int64_t copy_stride) {
  for (int64_t column = 0; column < p.columns; column += kPanelColumns) {
    const int64_t columns = std::min(kPanelColumns, p.columns - column);
    for (int64_t k = 0; k < p.inner; k += kDepth) {
      const int64_t depth = std::min(kDepth, p.inner - k);
      const bool narrow = p.b.dtype != DType::kFloat;
      const bool first_tile_packs = !narrow && !p.b.transposed && columns == kPanelColumns && p.rows > kTileRows + 2;
      if (narrow) {
        PackNarrow(p.b.From(k, column), depth, columns, panel);
      } else if (p.b.transposed) {
        Transpose(p.b.At(k, column), p.b.stride, columns, depth, panel, kPanelColumns);
      } else if (!first_tile_packs) {
        Copy(p.b.At(k, column), p.b.stride, depth, columns, panel, kPanelColumns);
      }
      const int64_t next_k = k + kDepth < p.inner ? k + kDepth : 0;
      const int64_t next_column = next_k == 0 ? std::min(column + kPanelColumns, p.columns) : column;
      const Prefetcher next(p.b.From(next_k, next_column), std::min(kDepth, p.inner - next_k),
                            std::min(kPanelColumns, p.columns - next_column));
      const bool adds = p.accumulate || k > 0;
      const float* bias = p.bias == nullptr ? nullptr : p.bias + column;
      for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
        // A tile of one or two rows has too few accumulators to keep the multipliers busy.
        const int64_t left = p.rows - row;
        rows = left > kTileRows + 2 ? kTileRows : left > kTileRows ? 4 : left;
        float* out = p.out + row * p.out_stride + column;
        const Tile tile{p.a.At(row, k),         p.a.stride, panel, depth, columns, out, p.out_stride, adds ? out : bias,
                        adds ? p.out_stride : 0};
        if (row == 0 && first_tile_packs) {
          MultiplyTile<kTileRows, kTileVectors, /*kPacks=*/true>(tile, p.b.At(k, column), p.b.stride);
        } else if (copy == nullptr && columns == kPanelColumns && left > kTileRows + 2) {
          const int64_t count = (left - 3) / kTileRows;
          (tile.base == nullptr ? MultiplyStrip<false> : MultiplyStrip<true>)(tile, count, next);
          rows *= count;
        } else {
          MultiplyAnyTile(tile, rows);
        }
        if (copy != nullptr) Copy(tile.a, p.a.stride, rows, depth, copy + row * copy_stride + k, copy_stride);
      }
    }
    if (copy != nullptr) p.a = {std::exchange(copy, nullptr), copy_stride};
  }
}

}  // namespace

void Multiply(const GemmArgs& p) {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kDepth * kPanelColumns + 2 * kBlockFloats);
  float* const panel = scratch.get();
  float* const copy = panel + kDepth * kPanelColumns;
  const int64_t copy_stride = (std::min(kBlockDepth, p.inner) + kLanes - 1) / kLanes * kLanes + kPadding;
  const int64_t block_rows = kBlockFloats / copy_stride / kTileRows * kTileRows;
  for (int64_t row = 0; row < p.rows; row += block_rows) {
    for (int64_t k = 0; k < p.inner; k += kBlockDepth) {
      GemmArgs block{std::min(block_rows, p.rows - row),
                     p.columns,
                     std::min(kBlockDepth, p.inner - k),
                     p.a.From(row, k),
                     p.b.From(k, 0),
                     p.out + row * p.out_stride,
                     p.out_stride,
                     p.accumulate || k > 0,
                     p.bias};
      if (p.a.transposed) {
        Transpose(block.a.At(0, 0), p.a.stride, block.inner, block.rows, copy, copy_stride);
        block.a = {copy, copy_stride};
      }
      const bool spread = block.a.stride > copy_stride && p.columns > 2 * kPanelColumns;
      MultiplyBlock(block, panel, spread ? copy : nullptr, copy_stride);
    }
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Multiply);

void Gemm(const GemmArgs& product) {
  for (int64_t row = 0; product.inner == 0 && !product.accumulate && row < product.rows; ++row) {
    for (int64_t j = 0; j < product.columns; ++j)
      product.out[row * product.out_stride + j] = product.bias == nullptr ? 0 : product.bias[j];
  }
  HWY_DYNAMIC_DISPATCH(Multiply)(product);
}

}  // namespace sluice::kernels::cpu
#endif
