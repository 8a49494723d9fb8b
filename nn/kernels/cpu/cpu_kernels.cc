#include "sluice/nn/kernels/cpu/cpu_kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "sluice/nn/kernels/cpu/activation.h"
#include "sluice/nn/kernels/cpu/elementwise.h"
#include "sluice/nn/kernels/cpu/norm.h"
#include "sluice/nn/kernels/cpu/optimizer.h"
#include "sluice/nn/kernels/cpu/paged_attention.h"
#include "sluice/nn/kernels/cpu/softmax.h"
#include "sluice/nn/kernels/nf4.h"
#include "sluice/nn/kernels/route.h"
#include "sluice/nn/kernels/square_bins.h"

namespace sluice::kernels {
namespace {

// Accesses a matrix of any dtype as fp32, a row at a time: in place if it is fp32, and otherwise through a cast copy.
class FloatRows {
 public:
  // If `data` is null, Read() and Blank() return null.
  FloatRows(DType dtype, const void* data, int64_t stride, int64_t width)
      : dtype_(dtype),
        data_(const_cast<void*>(data)),
        stride_(stride),
        width_(width),
        copy_(dtype == DType::kFloat || data == nullptr ? 0 : width) {}

  float* Read(int64_t row) {
    if (!copy_.empty()) cpu::CastToFloat(dtype_, static_cast<uint16_t*>(data_) + row * stride_, width_, copy_.data());
    return Blank(row);
  }

  // Returns an fp32 buffer for the row's new values. Write() must follow to store them.
  float* Blank(int64_t row) {
    if (!copy_.empty()) return copy_.data();
    return data_ == nullptr ? nullptr : static_cast<float*>(data_) + row * stride_;
  }

  void Write(int64_t row) {
    if (!copy_.empty()) cpu::CastFromFloat(dtype_, copy_.data(), width_, static_cast<uint16_t*>(data_) + row * stride_);
  }

 private:
  const DType dtype_;
  void* const data_;
  const int64_t stride_;
  const int64_t width_;
  std::vector<float> copy_;
};

// A reduction over rows that keeps a partial sum for each group of kGroupRows rows, so that the order of additions does
// not depend on the threads.
class PartialSums {
 public:
  static constexpr int64_t kGroupRows = 32;

  // `total` may be null, and then nothing is kept.
  PartialSums(float* total, int64_t rows, int64_t width)
      : total_(total), width_(width), sums_(total == nullptr ? 0 : (rows + kGroupRows - 1) / kGroupRows * width) {}

  // The grain size for a parallel loop, chosen so that no two threads share a group of rows.
  static int64_t Grain(int64_t width) { return kGroupRows * RowGrain(kGroupRows * width); }

  float* For(int64_t row) { return sums_.empty() ? nullptr : sums_.data() + row / kGroupRows * width_; }

  void AddToTotal() const {
    for (size_t start = 0; start < sums_.size(); start += width_) cpu::Add(total_, &sums_[start], width_, total_);
  }

 private:
  float* const total_;
  const int64_t width_;
  std::vector<float> sums_;
};

// Returns a norm's weight plus `offset`, or nothing for a null weight.
std::vector<float> GainsOf(const float* weight, int64_t width, float offset) {
  std::vector<float> gains(weight, weight == nullptr ? weight : weight + width);
  for (float& gain : gains) gain += offset;
  return gains;
}

// For route.h: one thread does all of a token.
struct OneLane {
  static constexpr int64_t kCount = 1;
  static int64_t Index() { return 0; }
  static float Sum(float value) { return value; }
  static float Max(float value) { return value; }
};

// Runs the Rope kernel, forward or backward, on all heads of `part` for the tokens in [start, end).
void RotateTokens(const Rope& args, const Rope::Part& part, int64_t start, int64_t end, PartialSums& of_weight) {
  const int64_t head_dim = args.head_dim;
  const int64_t width = part.heads * head_dim;
  const bool has_norm = part.norm_weight != nullptr;
  const int64_t rotated = part.table == nullptr ? 0 : args.rotary_dim;
  const std::vector<float> gains = GainsOf(part.norm_weight, head_dim, args.weight_offset);
  FloatRows inputs(args.dtype, !args.backward || has_norm ? part.input : nullptr, part.input_stride, width);
  FloatRows gradients(args.dtype, part.output_gradient, part.gradient_stride, width);
  FloatRows results(args.dtype, part.result, part.result_stride, width);
  for (int64_t token = start; token < end; ++token) {
    const int64_t position = args.positions != nullptr ? args.positions[token] : token % args.length;
    const float* const input = inputs.Read(token);
    const float* const source = args.backward ? gradients.Read(token) : input;
    float* const result = results.Blank(token);
    for (int64_t j = 0; j < width; j += head_dim) {
      const cpu::Moments moments =
          has_norm ? cpu::MomentsOf(input + j, head_dim, /*centred=*/false, args.epsilon) : cpu::Moments();
      const float* head = source + j;
      if (has_norm && !args.backward) {
        cpu::Normalise(head, head_dim, moments, gains.data(), nullptr, result + j);
        head = result + j;
      }
      if (rotated > 0) {
        const float* const cosines = part.table + position * head_dim;
        cpu::ApplyRope(head, cosines, cosines + head_dim / 2, rotated / 2, args.backward ? -1 : 1, result + j);
      }
      if (head != result + j) std::copy(head + rotated, head + head_dim, result + j + rotated);
      if (has_norm && args.backward) {
        cpu::NormaliseBackward(input + j, head_dim, /*centred=*/false, moments, gains.data(),
                               {.output = result + j, .input = result + j, .weight = of_weight.For(token)});
      }
    }
    results.Write(token);
  }
}

}  // namespace

void CpuKernels::Run(const NormForward& args, const Queue& /*queue*/) const {
  const int64_t width = args.width;
  const std::vector<float> gains = GainsOf(args.weight, width, args.weight_offset);
  parallel_for_(args.rows, RowGrain(width), [&](int64_t start, int64_t end) {
    FloatRows residuals(args.residual_dtype, args.residual, width, width);
    FloatRows updates(args.dtype, args.update, width, width);
    FloatRows sums(args.residual_dtype, args.sum, width, width);
    FloatRows outputs(args.dtype, args.output, width, width);
    for (int64_t row = start; row < end; ++row) {
      const float* input = residuals.Read(row);
      if (args.update != nullptr) {
        cpu::Add(input, updates.Read(row), width, sums.Blank(row));
        sums.Write(row);
        // The norm sees the rounded sum, as it does if a stage ends between the add and the norm.
        input = sums.Read(row);
      }
      const cpu::Moments moments = cpu::MomentsOf(input, width, args.mean != nullptr, args.epsilon);
      args.rstd[row] = moments.rstd;
      if (args.mean != nullptr) args.mean[row] = moments.mean;
      cpu::Normalise(input, width, moments, gains.data(), args.bias, outputs.Blank(row));
      outputs.Write(row);
    }
  });
}

void CpuKernels::Run(const NormBackward& args, const Queue& /*queue*/) const {
  const int64_t width = args.width;
  const bool centred = args.mean != nullptr;
  const std::vector<float> gains = GainsOf(args.weight, width, args.weight_offset);
  PartialSums of_weight(args.weight_gradient, args.rows, width);
  PartialSums of_bias(args.bias_gradient, args.rows, width);
  parallel_for_(args.rows, PartialSums::Grain(width), [&](int64_t start, int64_t end) {
    FloatRows sums(args.residual_dtype, args.sum, width, width);
    FloatRows outers(args.dtype, args.output_gradient, width, width);
    FloatRows extras(args.residual_dtype, args.sum_gradient, width, width);
    FloatRows results(args.residual_dtype, args.input_gradient, width, width);
    for (int64_t row = start; row < end; ++row) {
      const float* const outer = outers.Read(row);
      cpu::NormaliseBackward(sums.Read(row), width, centred, {centred ? args.mean[row] : 0, args.rstd[row]},
                             gains.data(), {outer, extras.Read(row), results.Blank(row), of_weight.For(row)});
      results.Write(row);
      if (float* const sum = of_bias.For(row)) cpu::Add(sum, outer, width, sum);
    }
  });
  of_weight.AddToTotal();
  of_bias.AddToTotal();
}

void CpuKernels::Run(const Rope& args, const Queue& /*queue*/) const {
  for (const Rope::Part& part : args.parts) {
    if (part.heads == 0) continue;
    PartialSums of_weight(part.weight_gradient, args.tokens, args.head_dim);
    parallel_for_(args.tokens, PartialSums::Grain(part.heads * args.head_dim),
                  [&](int64_t start, int64_t end) { RotateTokens(args, part, start, end, of_weight); });
    of_weight.AddToTotal();
  }
}

void CpuKernels::Run(const Activation& args, const Queue& /*queue*/) const {
  parallel_for_(args.rows, RowGrain(args.width), [&](int64_t start, int64_t end) { cpu::Activate(args, start, end); });
}

void CpuKernels::Run(const CrossEntropy& args, const Queue& /*queue*/) const {
  parallel_for_(args.rows, RowGrain(args.classes), [&](int64_t start, int64_t end) {
    FloatRows rows(args.dtype, args.logits, args.stride, args.classes);
    // Softmax() works in place, so it gets a copy if the logits are not to be overwritten with their gradient.
    std::vector<float> copy;
    std::vector<float> slopes(args.soft_cap == 0 ? 0 : args.classes);
    for (int64_t row = start; row < end; ++row) {
      const int64_t target = args.targets[row];
      float* logits = rows.Read(row);
      if (!args.differentiate) {
        copy.assign(logits, logits + args.classes);
        logits = copy.data();
      }
      float loss = target == args.ignored ? 0 : NAN;
      if (target == args.ignored || target < 0 || target >= args.classes) {
        std::fill_n(logits, args.classes, loss);
      } else {
        const float factor = args.weights != nullptr ? args.scale * args.weights[row] : args.scale;
        if (!slopes.empty()) cpu::SoftCap(logits, args.classes, args.soft_cap, slopes.data());
        const float chosen = logits[target];
        loss = cpu::Softmax(logits, args.classes, factor) - chosen;
        logits[target] -= factor;
        for (size_t j = 0; j < slopes.size(); ++j) logits[j] *= slopes[j];
      }
      if (args.losses != nullptr) args.losses[row] = loss;
      if (args.differentiate) rows.Write(row);
    }
  });
}

void CpuKernels::Run(const Route& args, const Queue& /*queue*/) const {
  parallel_for_(args.tokens, RowGrain(args.experts * args.top_k), [&](int64_t start, int64_t end) {
    for (int64_t token = start; token < end; ++token) RouteToken<OneLane>(args, token);
  });
}

void CpuKernels::Run(const RouteBackward& args, const Queue& /*queue*/) const {
  parallel_for_(args.forward.tokens, RowGrain(args.forward.experts * args.forward.top_k),
                [&](int64_t start, int64_t end) {
                  for (int64_t token = start; token < end; ++token) RouteTokenBackward<OneLane>(args, token);
                });
}

void CpuKernels::Run(const SortByExpert& args, const Queue& /*queue*/) const {
  std::fill_n(args.counts, args.experts, 0);
  for (int64_t choice = 0; choice < args.choices; ++choice) {
    if (args.chosen[choice] >= 0) ++args.counts[args.chosen[choice]];
  }
  std::vector<int32_t> next(args.experts);
  std::exclusive_scan(args.counts, args.counts + args.experts, next.begin(), 0);
  for (int32_t choice = 0; choice < args.choices; ++choice) {
    const int32_t row = args.rows[choice] = args.chosen[choice] < 0 ? -1 : next[args.chosen[choice]]++;
    if (row < 0) continue;
    args.row_choices[row] = choice;
    args.row_tokens[row] = static_cast<int32_t>(choice / args.top_k);
  }
}

void CpuKernels::Run(const SumRows& args, const Queue& /*queue*/) const {
  parallel_for_(args.rows, RowGrain(args.width * args.terms), [&](int64_t start, int64_t end) {
    FloatRows sources(args.dtype, args.source, args.width, args.width);
    FloatRows results(args.dtype, args.result, args.width, args.width);
    for (int64_t row = start; row < end; ++row) {
      float* const sum = results.Blank(row);
      std::fill_n(sum, args.width, 0);
      for (const int32_t index : std::span(args.indices + row * args.terms, args.terms)) {
        if (index >= 0) cpu::Add(sum, sources.Read(index), args.width, sum);
      }
      results.Write(row);
    }
  });
}

void CpuKernels::Run(const PagedAttention& args, const Queue& /*queue*/) const {
  parallel_for_(args.count * args.kv_heads, /*grain=*/1, [&](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) cpu::AttendToPages(args, i / args.kv_heads, i % args.kv_heads);
  });
}

void CpuKernels::Run(const EmbeddingBackward& args, const Queue& /*queue*/) const {
  FloatRows gradients(args.dtype, args.gradient, args.width, args.width);
  for (int64_t i = 0; i < args.tokens; ++i) {
    float* const sum = args.table_gradient + args.ids[i] * args.width;
    cpu::Add(sum, gradients.Read(i), args.width, sum);
  }
}

void CpuKernels::Run(const ColumnSums& args, const Queue& /*queue*/) const {
  PartialSums sums(args.sums, args.rows, args.columns);
  parallel_for_(args.rows, PartialSums::Grain(args.columns), [&](int64_t start, int64_t end) {
    FloatRows rows(args.dtype, args.matrix, args.columns, args.columns);
    for (int64_t row = start; row < end; ++row) cpu::Add(sums.For(row), rows.Read(row), args.columns, sums.For(row));
  });
  sums.AddToTotal();
}

void CpuKernels::Run(const Dequantize& args, const Queue& /*queue*/) const {
  // The two levels that each byte stands for.
  static const auto kPairs = [] {
    std::array<std::array<float, 2>, 256> pairs = {};
    for (int byte = 0; byte < 256; ++byte) pairs[byte] = {Nf4Level(byte >> 4), Nf4Level(byte & 15)};
    return pairs;
  }();
  parallel_for_(args.rows, RowGrain(args.width), [&](int64_t start, int64_t end) {
    FloatRows results(args.dtype, args.result, args.width, args.width);
    for (int64_t row = start; row < end; ++row) {
      float* const result = results.Blank(row);
      for (int64_t column = 0; column < args.width; column += kNf4Block) {
        const int64_t first = row * args.stride + column;
        const float absmax = args.absmax[first / kNf4Block];
        std::array<std::array<float, 2>, kNf4Block / 2> levels;
        for (int64_t j = 0; j < kNf4Block / 2; ++j) levels[j] = kPairs[args.codes[first / 2 + j]];
        for (int64_t j = 0; j < kNf4Block; ++j) result[column + j] = levels[j / 2][j % 2] * absmax;
      }
      results.Write(row);
    }
  });
}

void CpuKernels::Run(const SumOfSquares& args, const Queue& /*queue*/) const {
  parallel_for_(args.blocks, RowGrain(SumOfSquares::kBlock), [&](int64_t start, int64_t end) {
    std::array<uint64_t, kSquareBins> bins = {};
    for (int64_t block = start; block < end; ++block) {
      const float norm = cpu::Norm(args.values + block * SumOfSquares::kBlock, SumOfSquares::kBlock);
      const BinnedSquare square = BinSquare(std::bit_cast<uint32_t>(norm));
      bins[square.bin] += square.amount;
    }
    for (int bin = 0; bin < kSquareBins; ++bin) {
      if (bins[bin] != 0) std::atomic_ref(args.bins[bin]) += bins[bin];
    }
  });
}

void CpuKernels::Run(const Update& args, const Queue& /*queue*/) const {
  parallel_for_(args.count, /*grain=*/16384, [&](int64_t start, int64_t end) { cpu::Step(args, start, end); });
}

}  // namespace sluice::kernels
