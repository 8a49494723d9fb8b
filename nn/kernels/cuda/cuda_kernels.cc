// Chooses each kernel's grid. A grid follows from the sizes alone, and so does the order of every sum.
#include "sluice/nn/kernels/cuda/cuda_kernels.h"

#include <algorithm>
#include <array>

#include "sluice/nn/kernels/cuda/driver.h"
#include "sluice/nn/kernels/cuda/grid.h"
#include "sluice/nn/kernels/nf4.h"
#include "sluice/nn/kernels/square_bins.h"

namespace sluice::kernels::cuda {
namespace {

// For BlockReduce().
constexpr int64_t kReductionBytes = kWarp * sizeof(float);
// One launch of sluice_column_sums takes up to this many rows. A kernel that leaves partial sums stays within it.
constexpr int64_t kMaxPartialRows = 2048;

int64_t DivideUp(int64_t size, int64_t divisor) { return (size + divisor - 1) / divisor; }

// Spreads a row over as few tiles as `max_threads` allows, with a pack for each thread and whole warps.
Grid RowsByTiles(int64_t rows, int64_t width, int64_t max_threads, int64_t shared_bytes = 0) {
  const int64_t tiles = DivideUp(width, max_threads * kPack);
  return {rows, tiles, DivideUp(width, tiles * kWarp * kPack) * kWarp, shared_bytes};
}

// One block for each row, whose threads loop over it.
Grid BlockPerRow(int64_t rows, int64_t width, int64_t max_threads) {
  return {rows, 1, RowsByTiles(rows, width, max_threads).threads, kReductionBytes};
}

class Launcher final : public Kernels {
 public:
  void Run(const NormForward& args, const Queue& queue) const override {
    Launch("sluice_norm_forward", BlockPerRow(args.rows, args.width, kNormThreads), &args, queue.stream);
  }

  void Run(const NormBackward& args, const Queue& queue) const override {
    // As many groups of rows as an H100 runs at once, but few enough that their partial sums, if any, cost little.
    const int64_t threads = RowsByTiles(1, args.width, kNormThreads).threads;
    const int64_t groups = std::min({DivideUp(args.rows, 4), 132 * (kNormThreads / threads), kMaxPartialRows});
    NormBackward partial = args;
    if (args.weight_gradient != nullptr) partial.weight_gradient = queue.scratch(groups * args.width);
    if (args.bias_gradient != nullptr) partial.bias_gradient = queue.scratch(groups * args.width);
    Launch(args.mean != nullptr ? "sluice_layer_norm_backward" : "sluice_rms_norm_backward",
           RowsByTiles(groups, args.width, kNormThreads, kReductionBytes), &partial, queue.stream);
    AddPartialSums(partial.weight_gradient, groups, args.width, args.weight_gradient, queue);
    AddPartialSums(partial.bias_gradient, groups, args.width, args.bias_gradient, queue);
  }

  void Run(const Rope& args, const Queue& queue) const override {
    const int64_t lanes = args.tokens * args.parts[0].heads * LanesPerHead(args.head_dim);
    Grid grid{DivideUp(lanes, kRopeThreads), 3, std::min<int64_t>(kRopeThreads, DivideUp(lanes, kWarp) * kWarp)};
    if (std::ranges::none_of(args.parts, &Rope::Part::norm_weight))
      return Launch(args.backward ? "sluice_rope_backward" : "sluice_rope_forward", grid, &args, queue.stream);
    if (!args.backward) return Launch("sluice_qk_norm_rope_forward", grid, &args, queue.stream);

    grid.blocks_x = std::min(grid.blocks_x, kMaxPartialRows * kWarp / grid.threads);
    const int64_t warps = grid.blocks_x * grid.threads / kWarp;
    Rope partial = args;
    for (Rope::Part& part : partial.parts) {
      if (part.weight_gradient != nullptr) part.weight_gradient = queue.scratch(warps * args.head_dim);
    }
    Launch("sluice_qk_norm_rope_backward", grid, &partial, queue.stream);
    for (int i = 0; i < 3; ++i)
      AddPartialSums(partial.parts[i].weight_gradient, warps, args.head_dim, args.parts[i].weight_gradient, queue);
  }

  void Run(const Activation& args, const Queue& queue) const override {
    if (args.factors != nullptr)
      return Launch("sluice_weighted_swiglu", BlockPerRow(args.rows, args.width, kElementwiseThreads), &args,
                    queue.stream);
    constexpr std::array kByKind = {"sluice_gelu", "sluice_swiglu", "sluice_geglu"};
    Launch(kByKind[static_cast<int>(args.kind)], RowsByTiles(args.rows, args.width, kElementwiseThreads), &args,
           queue.stream);
  }

  void Run(const CrossEntropy& args, const Queue& queue) const override {
    // Two blocks on a multiprocessor overlap better, but only while all their rows fit the L2 cache.
    const int64_t threads = args.classes > 1 << 16 ? kCrossEntropyThreads : kCrossEntropyThreads / 2;
    Launch(args.soft_cap == 0 ? "sluice_cross_entropy" : "sluice_capped_cross_entropy",
           BlockPerRow(args.rows, args.classes, threads), &args, queue.stream);
  }

  void Run(const PagedAttention& args, const Queue& queue) const override {
    constexpr int64_t kBytes = kReductionBytes + int64_t{kPagedAttentionThreads} * kPack * sizeof(float);
    Launch("sluice_paged_attention", {args.count, args.kv_heads * args.group_size, kPagedAttentionThreads, kBytes},
           &args, queue.stream);
  }

  void Run(const Route& args, const Queue& queue) const override {
    Launch("sluice_route", {args.tokens, 1, kWarp}, &args, queue.stream);
  }

  void Run(const RouteBackward& args, const Queue& queue) const override {
    Launch("sluice_route_backward", {args.forward.tokens, 1, kWarp}, &args, queue.stream);
  }

  void Run(const SortByExpert& args, const Queue& queue) const override {
    const int64_t threads = RowsByTiles(1, args.choices, kSortThreads).threads;
    Launch("sluice_sort_by_expert", {args.experts, 1, threads, 2 * threads * int64_t{sizeof(int32_t)}}, &args,
           queue.stream);
  }

  void Run(const SumRows& args, const Queue& queue) const override {
    const int64_t packs = args.rows * DivideUp(args.width, kPack);
    Launch("sluice_sum_rows", {DivideUp(packs, kElementwiseThreads), 1, kElementwiseThreads}, &args, queue.stream);
  }

  void Run(const EmbeddingBackward& args, const Queue& queue) const override {
    Launch("sluice_embedding_backward", RowsByTiles(args.tokens, args.width, kElementwiseThreads), &args, queue.stream);
  }

  void Run(const ColumnSums& args, const Queue& queue) const override {
    const int64_t groups = args.rows <= kMaxPartialRows ? 1 : std::min(DivideUp(args.rows, 512), kMaxPartialRows);
    const int64_t threads = std::min<int64_t>(DivideUp(args.rows, 8) * kWarp, kColumnSumsThreads);
    ColumnSums first = args;
    if (groups > 1) first.sums = queue.scratch(groups * args.columns);
    Launch("sluice_column_sums", {DivideUp(args.columns, kWarp), groups, threads, threads * SizeOf(DType::kFloat)},
           &first, queue.stream);
    if (groups > 1) AddPartialSums(first.sums, groups, args.columns, args.sums, queue);
  }

  void Run(const Dequantize& args, const Queue& queue) const override {
    Launch("sluice_dequantize", RowsByTiles(args.rows, args.width, kElementwiseThreads, kNf4Levels * sizeof(float)),
           &args, queue.stream);
  }

  void Run(const SumOfSquares& args, const Queue& queue) const override {
    const int64_t blocks = std::min<int64_t>(DivideUp(args.blocks, 4 * kElementwiseThreads / kWarp), 4096);
    Launch("sluice_sum_of_squares", {blocks, 1, kElementwiseThreads, kSquareBins * sizeof(uint64_t)}, &args,
           queue.stream);
  }

  void Run(const Update& args, const Queue& queue) const override {
    Launch("sluice_update", {DivideUp(args.count, kElementwiseThreads * kPack), 1, kElementwiseThreads}, &args,
           queue.stream);
  }

 private:
  void AddPartialSums(const float* partial, int64_t rows, int64_t columns, float* sums, const Queue& queue) const {
    if (sums != nullptr) Run(ColumnSums{DType::kFloat, rows, columns, partial, sums}, queue);
  }
};

}  // namespace
}  // namespace sluice::kernels::cuda

const sluice::kernels::Kernels& sluice::kernels::CudaKernels() {
  static const auto* const kKernels = new cuda::Launcher;
  return *kKernels;
}
