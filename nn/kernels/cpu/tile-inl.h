// The micro-kernel of the fp32 matmul and of attention: a tile of the result that stays in registers. Highway includes
// this file once for each target, so its include guard toggles.
#if defined(SLUICE_NN_KERNELS_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_NN_KERNELS_CPU_TILE_INL_H_
#undef SLUICE_NN_KERNELS_CPU_TILE_INL_H_
#else
#define SLUICE_NN_KERNELS_CPU_TILE_INL_H_
#endif

#include <cstdint>

#include "sluice/nn/kernels/cpu/packing-inl.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

// A tile takes 24 of AVX-512's 32 registers, or 12 of the 16 that narrower targets have.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// `out` [rows, columns] = `a` [rows, depth] times `b` [depth, columns], plus `base`.
struct Tile {
  const float* a;
  // The distances in `a` from one row to the next, and from one column to the next.
  int64_t a_stride;
  int64_t a_step;
  // Its rows are read in whole vectors.
  const float* b;
  int64_t b_stride;
  int64_t depth;
  int64_t columns;
  float* out;
  int64_t out_stride;
  // What the matmul's result is added to, or null. A bias has a stride of 0.
  const float* base = nullptr;
  int64_t base_stride = 0;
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
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i, tile.out += tile.out_stride) {
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
        const int64_t count = j + 1 < kVectors ? kLanes : last;
        if (based) sums_[i][j] += Load(tile.base + j * kLanes, count);
        Store(sums_[i][j], tile.out + j * kLanes, count);
      }
      if (based) tile.base += tile.base_stride;
    }
    tile.a += kRows * tile.a_stride;
  }

 private:
  Vector sums_[kRows][kVectors];
};

HWY_INLINE void PrefetchResult(const float* row, int64_t columns) {
  PrefetchForWriting(row, columns * int64_t{sizeof(float)});
}

// Computes one tile. If inlined, it would share 16 registers with its caller's constants and spill an accumulator. With
// `kPacks` it copies `b` to `panel` [depth, kTileColumns] as it goes, which hides the copy behind the arithmetic.
template <int kRows, int kVectors, bool kPacks = false>
HWY_NOINLINE void MultiplyTile(const Tile& given, float* panel = nullptr) {
  // Copied, since a vector store could change anything as far as the compiler knows.
  Tile tile = given;
  Sums<kRows, kVectors> sums;
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) PrefetchResult(tile.out + i * tile.out_stride, kVectors * kLanes);
  const float* a = tile.a;
  const float* b = tile.b;
  int64_t k = 0;
  const auto step = [&](const float* column, int64_t stride) SLUICE_LAMBDA {
    sums.Add(column, stride, b, kPacks ? panel + k * kTileColumns : nullptr);
    b += tile.b_stride;
    ++k;
  };
  // Advancing each row's address at each step would take longer than a narrow tile's arithmetic. These loops address
  // most of `a` by constant offsets.
  constexpr int kSteps = 4;
  for (; tile.a_stride == 1 && k < tile.depth; a += tile.a_step) step(a, 1);
  for (; kVectors <= 2 && tile.a_step == 1 && k + kSteps <= tile.depth; a += kSteps) {
    SLUICE_UNROLL for (int i = 0; i < kSteps; ++i) step(a + i, tile.a_stride);
  }
  for (; k < tile.depth; a += tile.a_step) step(a, tile.a_stride);
  sums.Write(tile, tile.base != nullptr, tile.columns - (kVectors - 1) * kLanes);
}

// Computes a tile of 1 to kTileRows rows, and of 1 to kTileColumns columns.
template <int kRows = kTileRows, int kVectors = kTileVectors>
HWY_INLINE void MultiplyAnyTile(const Tile& tile, int64_t rows) {
  if constexpr (kVectors == kTileVectors && kRows > 1) {
    if (rows < kRows) return MultiplyAnyTile<kRows - 1, kVectors>(tile, rows);
  }
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) return MultiplyAnyTile<kRows, kVectors - 1>(tile, rows);
  }
  MultiplyTile<kRows, kVectors>(tile);
}

// The rows of the next tile, of `left` that remain. A tile of one or two rows has too few accumulators to keep the
// multipliers busy.
inline int64_t NextTileRows(int64_t left) { return left > kTileRows + 2 ? kTileRows : left > kTileRows ? 4 : left; }

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
