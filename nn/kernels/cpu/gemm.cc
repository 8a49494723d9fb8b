#include "sluice/nn/kernels/cpu/gemm.h"

#include <algorithm>
#include <utility>

#include "hwy/aligned_allocator.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/gemm.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/casts-inl.h"
#include "sluice/nn/kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

// The inner dimension is split evenly into panels of `b` of at most this depth. Each panel's partial sum is rounded on
// its own, so changing this size changes the result's bits.
constexpr int64_t kMaxDepth = 256;
// The hot loop prefetches after each stretch of this many steps along the inner dimension.
constexpr int64_t kStretch = 32;
// A block of `a` stays in the second-level cache, which processors with narrower vectors have less of.
constexpr int64_t kBlockDepth = kLanes == 16 ? 576 : kMaxDepth;
constexpr int64_t kBlockFloats = (kLanes == 16 ? 152 : 72) * 1024;
// Copying a block whose rows lie far apart pays if more panels than this use it.
constexpr int64_t kPanelsToCopy = kLanes == 16 ? 16 : 2;
// A transposed `a` is read as it lies if at most this many panels use it, and it is no deeper than this. Otherwise a
// row-major copy pays.
constexpr int64_t kPanelsToTranspose = 4;
constexpr int64_t kDepthToTranspose = 64;
// A tile of one vector needs this many rows to keep the multipliers busy.
constexpr int kNarrowTileRows = 8;
// Padding between the rows of a copied block, so that they do not all fall into one set of the cache.
constexpr int64_t kPadding = kLineFloats;

// Casts a panel of `b` to fp32, and packs it in rows of kTileColumns.
void PackPanel(const Operand& b, int64_t depth, int64_t columns, float* panel) {
  if (!b.transposed) return WidenRows(b.dtype, b.data, b.stride, depth, columns, panel, kTileColumns);
  if (b.dtype == DType::kFloat) return Transpose(b.At(0, 0), b.stride, columns, depth, panel, kTileColumns);
  float wide[kLanes * kMaxDepth];
  for (int64_t first = 0; first < columns; first += kLanes) {
    const int64_t count = std::min(kLanes, columns - first);
    WidenRows(b.dtype, b.From(0, first).data, b.stride, count, depth, wide, kMaxDepth);
    Transpose(wide, kMaxDepth, count, depth, panel + first, kTileColumns);
  }
}

// Computes `count` whole tiles, from `given` downwards. This is the hot loop. Its prefetches are spread through the
// arithmetic, which a burst of them would stall.
template <bool kBased>
HWY_NOINLINE void MultiplyStrip(const Tile& given, int64_t count, Prefetcher next) {
  Tile tile = given;
  const int64_t stretches = tile.depth / kStretch;
  const int64_t extra_lines = (next.lines() + count - 1) / count - stretches;
  for (; count > 0; --count) {
    for (int64_t i = 0; i < extra_lines; ++i) next.Line();
    for (int64_t i = stretches; i < kTileRows; ++i) PrefetchResult(tile.out + i * tile.out_stride, kTileColumns);
    Sums<kTileRows, kTileVectors> sums;
    const float* a = tile.a;
    const float* panel = tile.b;
    for (int64_t i = 0; i < stretches; ++i) {
      if (i < kTileRows) PrefetchResult(tile.out + i * tile.out_stride, kTileColumns);
      next.Line();
#pragma GCC unroll 2
      for (const float* end = a + kStretch; a != end; ++a, panel += kTileColumns) sums.Add(a, tile.a_stride, panel);
    }
    for (; a != tile.a + tile.depth; ++a, panel += kTileColumns) sums.Add(a, tile.a_stride, panel);
    sums.Write(tile, kBased, kLanes);
  }
}

// Runs a matmul whose `a` fits the cache. If `copy` is not null, the first panel's tiles copy their rows of `a` there
// for the later panels, so that the arithmetic hides the wait for those rows.
void MultiplyBlock(GemmArgs p, int64_t panel_depth, float* panel, float* copy, int64_t copy_stride) {
  for (int64_t column = 0; column < p.columns; column += kTileColumns) {
    const int64_t columns = std::min(kTileColumns, p.columns - column);
    for (int64_t k = 0; k < p.inner; k += panel_depth) {
      const int64_t depth = std::min(panel_depth, p.inner - k);
      const bool first_tile_packs =
          p.b.dtype == DType::kFloat && !p.b.transposed && columns == kTileColumns && p.rows > kTileRows + 2;
      if (!first_tile_packs) PackPanel(p.b.From(k, column), depth, columns, panel);
      const int64_t next_k = k + panel_depth < p.inner ? k + panel_depth : 0;
      const int64_t next_column = next_k == 0 ? std::min(column + kTileColumns, p.columns) : column;
      const Prefetcher next(p.b.From(next_k, next_column), std::min(panel_depth, p.inner - next_k),
                            std::min(kTileColumns, p.columns - next_column));
      const bool adds = p.accumulate || k > 0;
      const float* bias = p.bias == nullptr ? nullptr : p.bias + column;
      for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
        const int64_t left = p.rows - row;
        rows = NextTileRows(left);
        float* out = p.out + row * p.out_stride + column;
        Tile tile{p.a.At(row, k),
                  p.a.transposed ? 1 : p.a.stride,
                  p.a.transposed ? p.a.stride : 1,
                  panel,
                  kTileColumns,
                  depth,
                  columns,
                  out,
                  p.out_stride,
                  adds ? out : bias,
                  adds ? p.out_stride : 0};
        if (row == 0 && first_tile_packs) {
          tile.b = p.b.At(k, column);
          tile.b_stride = p.b.stride;
          MultiplyTile<kTileRows, kTileVectors, /*kPacks=*/true>(tile, panel);
        } else if (copy == nullptr && !p.a.transposed && columns == kTileColumns && left > kTileRows + 2) {
          const int64_t count = (left - 3) / kTileRows;
          (tile.base == nullptr ? MultiplyStrip<false> : MultiplyStrip<true>)(tile, count, next);
          rows *= count;
        } else if (columns <= kLanes && left >= kNarrowTileRows) {
          MultiplyTile<kNarrowTileRows, 1>(tile);
          rows = kNarrowTileRows;
        } else {
          MultiplyAnyTile(tile, rows);
        }
        if (copy != nullptr)
          WidenRows(DType::kFloat, tile.a, p.a.stride, rows, depth, copy + row * copy_stride + k, copy_stride);
      }
    }
    if (copy != nullptr) p.a = {std::exchange(copy, nullptr), copy_stride};
  }
}

}  // namespace

void Multiply(const GemmArgs& p) {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kMaxDepth * kTileColumns + 2 * kBlockFloats);
  float* const panel = scratch.get();
  float* const copy = panel + kMaxDepth * kTileColumns;
  const int64_t panel_depth = EvenChunk(p.inner, kMaxDepth, kStretch);
  const int64_t block_depth = kBlockDepth / panel_depth * panel_depth;
  const int64_t copy_stride = CeilDiv(std::min(block_depth, p.inner), kLanes) * kLanes + kPadding;
  const int64_t block_rows = EvenChunk(p.rows, kBlockFloats / copy_stride / kTileRows * kTileRows, kTileRows);
  for (int64_t row = 0; row < p.rows; row += block_rows) {
    for (int64_t k = 0; k < p.inner; k += block_depth) {
      GemmArgs block{std::min(block_rows, p.rows - row),
                     p.columns,
                     std::min(block_depth, p.inner - k),
                     p.a.From(row, k),
                     p.b.From(k, 0),
                     p.out + row * p.out_stride,
                     p.out_stride,
                     p.accumulate || k > 0,
                     p.bias};
      if (p.a.transposed && (p.columns > kPanelsToTranspose * kTileColumns || p.inner > kDepthToTranspose)) {
        Transpose(block.a.At(0, 0), p.a.stride, block.inner, block.rows, copy, copy_stride);
        block.a = {copy, copy_stride};
      }
      const bool spread =
          !block.a.transposed && block.a.stride > copy_stride && p.columns > kPanelsToCopy * kTileColumns;
      MultiplyBlock(block, panel_depth, panel, spread ? copy : nullptr, copy_stride);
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
  if (product.inner > 0 && product.rows > 0) HWY_DYNAMIC_DISPATCH(Multiply)(product);
}

}  // namespace sluice::kernels::cpu
#endif
