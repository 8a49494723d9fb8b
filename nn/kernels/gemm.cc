#include "sluice/nn/kernels/gemm.h"

#include <algorithm>
#include <cstring>

#include "hwy/aligned_allocator.h"

#define HWY_TARGET_INCLUDE "nn/kernels/gemm.cc"
#include "hwy/foreach_target.h"
// Then the rest, once for each target.
#include "sluice/nn/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::HWY_NAMESPACE {
namespace {

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of the 16 that narrower targets have.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelColumns = kTileVectors * kLanes;
// The depth of a panel of `b`. The sum over each such stretch is rounded on its own, so this decides the bits.
constexpr int64_t kDepth = 256;
// A block of `a` stays in the second-level cache, which processors with narrower vectors have less of.
constexpr int64_t kBlockDepth = kLanes == 16 ? 2 * kDepth : kDepth;
constexpr int64_t kBlockFloats = (kLanes == 16 ? 144 : 72) * 1024;
// Between the rows of a copied block, so that they do not all fall into one set of the cache.
constexpr int64_t kPadding = 16;

// Writes the transpose of `from` [rows, columns] to `to`, which has room for whole vectors. The excess is zero.
void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const float* source = from + row * from_stride + column;
      const bool whole = row + kLanes <= rows && column + kLanes <= columns;
      Vector square[kLanes];
      if (whole) {
        SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = hn::LoadU(kTag, source + i * from_stride);
      } else {
        SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
            row + i < rows ? Load(source + i * from_stride, columns - column) : hn::Zero(kTag);
      }
      SLUICE_UNROLL for (int round = 1; round < kLanes; round *= 2) {
        Vector mixed[kLanes];
        SLUICE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
          mixed[2 * i] = hn::InterleaveWholeLower(kTag, square[i], square[i + kLanes / 2]);
          mixed[2 * i + 1] = hn::InterleaveWholeUpper(kTag, square[i], square[i + kLanes / 2]);
        }
        SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
      }
      SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (whole || column + i < columns) hn::StoreU(square[i], kTag, to + (column + i) * to_stride + row);
      }
    }
  }
}

// Copies `b` [depth, columns] to rows of kPanelColumns.
void PackPanel(const Operand& b, int64_t depth, int64_t columns, float* panel) {
  if (b.transposed) return Transpose(b.data, b.stride, columns, depth, panel, kPanelColumns);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t j = 0; j < columns; j += kLanes)
      hn::Store(Load(b.data + k * b.stride + j, columns - j), kTag, panel + k * kPanelColumns + j);
  }
}

// Asks for the memory of the next panel a little at a time, while this one is being used. Weights come from main
// memory.
class Prefetcher {
 public:
  Prefetcher(const Operand& b, int64_t depth, int64_t columns, int64_t turns)
      : b_(b),
        runs_(b.transposed ? columns : depth),
        run_length_(b.transposed ? depth : columns),
        per_turn_((runs_ + turns - 1) / turns) {}

  void Turn() {
    for (const int64_t end = std::min(runs_, next_ + per_turn_); next_ < end; ++next_) {
      for (int64_t i = 0; i < run_length_; i += 16) __builtin_prefetch(b_.data + next_ * b_.stride + i, 0, 2);
    }
  }

 private:
  const Operand b_;
  const int64_t runs_;
  const int64_t run_length_;
  const int64_t per_turn_;
  int64_t next_ = 0;
};

struct Tile {
  const float* a;
  int64_t a_stride;
  const float* panel;
  int64_t depth;
  int64_t columns;
  float* out;
  int64_t out_stride;
  // What the product is added to, if anything. A bias has a stride of 0.
  const float* base;
  int64_t base_stride;
};

// Inlined, it would share 16 registers with its caller's constants, and keep one of its sums in memory.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Tile& tile) {
  Vector sums[kRows][kVectors];
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = hn::Zero(kTag);
      __builtin_prefetch(tile.out + i * tile.out_stride + j * kLanes, 1, 2);
    }
  }
  const float* panel = tile.panel;
  const int64_t a_stride = tile.a_stride;
  for (const float *a = tile.a, *end = a + tile.depth; a < end; ++a, panel += kPanelColumns) {
    Vector b[kVectors];
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) b[j] = hn::Load(kTag, panel + j * kLanes);
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vector factor = Splat(a[i * a_stride]);
      SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, b[j], sums[i][j]);
    }
  }
  SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
    SLUICE_UNROLL for (int j = 0; j < kVectors; ++j) {
      const int64_t count = j + 1 < kVectors ? kLanes : tile.columns - j * kLanes;
      if (tile.base != nullptr) sums[i][j] += Load(tile.base + i * tile.base_stride + j * kLanes, count);
      Store(sums[i][j], tile.out + i * tile.out_stride + j * kLanes, count);
    }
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

// For a product whose `a` is row-major and fits the cache.
void MultiplyBlock(const Product& p, float* panel) {
  for (int64_t column = 0; column < p.columns; column += kPanelColumns) {
    const int64_t columns = std::min(kPanelColumns, p.columns - column);
    for (int64_t k = 0; k < p.inner; k += kDepth) {
      const int64_t depth = std::min(kDepth, p.inner - k);
      PackPanel(p.b.From(k, column), depth, columns, panel);
      const int64_t next_k = k + kDepth < p.inner ? k + kDepth : 0;
      const int64_t next_column = next_k == 0 ? std::min(column + kPanelColumns, p.columns) : column;
      Prefetcher next(p.b.From(next_k, next_column), std::min(kDepth, p.inner - next_k),
                      std::min(kPanelColumns, p.columns - next_column), p.rows / kTileRows + 1);
      const bool adds = p.accumulate || k > 0;
      const float* bias = p.bias == nullptr ? nullptr : p.bias + column;
      for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
        next.Turn();
        // A tile of one or two rows has too few sums to keep the multipliers busy.
        const int64_t left = p.rows - row;
        rows = left > kTileRows + 2 ? kTileRows : left > kTileRows ? 4 : left;
        float* out = p.out + row * p.out_stride + column;
        MultiplyAnyTile({p.a.At(row, k), p.a.stride, panel, depth, columns, out, p.out_stride, adds ? out : bias,
                         adds ? p.out_stride : 0},
                        rows);
      }
    }
  }
}

}  // namespace

void Multiply(const Product& p) {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kDepth * kPanelColumns + 2 * kBlockFloats);
  float* const panel = scratch.get();
  float* const copy = panel + kDepth * kPanelColumns;
  const int64_t copy_stride = (std::min(kBlockDepth, p.inner) + kLanes - 1) / kLanes * kLanes + kPadding;
  const int64_t block_rows = kBlockFloats / copy_stride / kTileRows * kTileRows;
  for (int64_t row = 0; row < p.rows; row += block_rows) {
    for (int64_t k = 0; k < p.inner; k += kBlockDepth) {
      Product block{std::min(block_rows, p.rows - row),
                    p.columns,
                    std::min(kBlockDepth, p.inner - k),
                    p.a.From(row, k),
                    p.b.From(k, 0),
                    p.out + row * p.out_stride,
                    p.out_stride,
                    p.accumulate || k > 0,
                    p.bias};
      if (p.a.transposed) {
        Transpose(block.a.data, p.a.stride, block.inner, block.rows, copy, copy_stride);
        block.a = {copy, copy_stride};
      } else if (p.a.stride > copy_stride && p.columns > 2 * kPanelColumns) {
        for (int64_t i = 0; i < block.rows; ++i)
          std::memcpy(copy + i * copy_stride, block.a.At(i, 0), block.inner * sizeof(float));
        block.a = {copy, copy_stride};
      }
      MultiplyBlock(block, panel);
    }
  }
}

}  // namespace sluice::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels {

HWY_EXPORT(Multiply);

void Gemm(const Product& product) {
  for (int64_t row = 0; product.inner == 0 && !product.accumulate && row < product.rows; ++row) {
    for (int64_t j = 0; j < product.columns; ++j)
      product.out[row * product.out_stride + j] = product.bias == nullptr ? 0 : product.bias[j];
  }
  HWY_DYNAMIC_DISPATCH(Multiply)(product);
}

}  // namespace sluice::kernels
#endif
