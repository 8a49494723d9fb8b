#include "sluice/nn/kernels/rows.h"

#include <cmath>
#include <utility>

#define HWY_TARGET_INCLUDE "nn/kernels/rows.cc"
#include "hwy/foreach_target.h"
// Then the rest, once for each target.
#include "sluice/nn/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::HWY_NAMESPACE {
namespace {

// tanh-GELU is x * sigmoid(x * (kLinear + kCubic * x^2)).
constexpr float kLinear = 1.5957691216F;
constexpr float kCubic = kLinear * 0.044715F;

struct Sigmoid {
  Vector value;
  Vector slope;
};

HWY_INLINE Sigmoid SigmoidOf(Vector x) {
  const Vector small = ExpOfNegative(hn::Neg(hn::Abs(x)));
  const Vector upper = Splat(1) / (Splat(1) + small);
  const Vector lower = small * upper;
  return {hn::IfThenElse(x < hn::Zero(kTag), lower, upper), lower * upper};
}

// Calls `body` with a function that loads from `row`, plus `bias` if there is one. So no branch is left inside a loop.
template <typename Body>
HWY_INLINE void WithBias(const float* row, const float* bias, const Body& body) {
  if (bias == nullptr) return body([row](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes); });
  body([=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes) + Load(bias + j, lanes); });
}

HWY_INLINE Sigmoid GeluGate(Vector x) { return SigmoidOf(x * hn::MulAdd(x * x, Splat(kCubic), Splat(kLinear))); }

HWY_INLINE Vector Normalised(const float* row, const float* moments, int64_t count) {
  return (Load(row, count) - Splat(moments[0])) * Splat(moments[1]);
}

}  // namespace

void ActivateRows(Activation kind, const float* input, const float* bias, int64_t rows, int64_t width, float* output) {
  for (int64_t i = 0; i < rows; ++i, input += kind == Activation::kGelu ? width : 2 * width, output += width) {
    WithBias(input, bias, [=](const auto& load) SLUICE_LAMBDA {
      if (kind == Activation::kGelu) {
        return Fill(output, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
          const Vector x = load(j, lanes);
          return x * GeluGate(x).value;
        });
      }
      Fill(output, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
        const Vector x = load(j, lanes);
        return x * (SigmoidOf(x).value * load(width + j, lanes));
      });
    });
  }
}

void ActivateRowsBackward(Activation kind, const float* input, const float* bias, const float* gradient, int64_t rows,
                          int64_t width, float* result) {
  const int64_t input_width = kind == Activation::kGelu ? width : 2 * width;
  for (int64_t i = 0; i < rows; ++i, input += input_width, result += input_width, gradient += width) {
    WithBias(input, bias, [=](const auto& load) SLUICE_LAMBDA {
      if (kind == Activation::kGelu) {
        return Fill(result, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
          const Vector x = load(j, lanes);
          const Sigmoid gate = GeluGate(x);
          return Load(gradient + j, lanes) *
                 hn::MulAdd(x * gate.slope, hn::MulAdd(x * x, Splat(3 * kCubic), Splat(kLinear)), gate.value);
        });
      }
      for (int64_t j = 0; j < width; j += kLanes) {
        const Vector x = load(j, width - j);
        const Vector outer = Load(gradient + j, width - j);
        const Sigmoid gate = SigmoidOf(x);
        Store(outer * load(width + j, width - j) * hn::MulAdd(x, gate.slope, gate.value), result + j, width - j);
        Store(outer * x * gate.value, result + width + j, width - j);
      }
    });
  }
}

// Adds `term(row, column)` over the rows to `sums`. A few rows at a time, so that it reads along them.
template <typename Term>
HWY_INLINE void AddOverRows(int64_t rows, int64_t columns, float* sums, const Term& term) {
  constexpr int64_t kRowsAtOnce = 16;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Vector sum = hn::Zero(kTag);
      for (int64_t i = first; i < HWY_MIN(rows, first + kRowsAtOnce); ++i) sum += term(i, j);
      Store(Load(sums + j, columns - j) + sum, sums + j, columns - j);
    }
  }
}

void SumColumns(const float* matrix, int64_t stride, int64_t rows, int64_t columns, float* sums) {
  AddOverRows(rows, columns, sums,
              [&](int64_t i, int64_t j) HWY_ATTR { return Load(matrix + i * stride + j, columns - j); });
}

void SumNormalisedColumns(const float* input, const float* moments, const float* gradient, int64_t stride, int64_t rows,
                          int64_t columns, float* sums) {
  AddOverRows(rows, columns, sums, [&](int64_t i, int64_t j) HWY_ATTR {
    return Normalised(input + i * stride + j, moments + 2 * i, columns - j) *
           Load(gradient + i * stride + j, columns - j);
  });
}

void NormaliseRows(const float* input, const float* weight, const float* bias, float epsilon, int64_t rows,
                   int64_t width, float* output, float* moments) {
  for (int64_t i = 0; i < rows; ++i, input += width, output += width, moments += 2) {
    Vector sum = hn::Zero(kTag);
    for (int64_t j = 0; j < width; j += kLanes) sum += Load(input + j, width - j);
    moments[0] = hn::ReduceSum(kTag, sum) / static_cast<float>(width);
    Vector squares = hn::Zero(kTag);
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vector centred = First(Load(input + j, width - j) - Splat(moments[0]), width - j);
      squares = hn::MulAdd(centred, centred, squares);
    }
    moments[1] = 1 / std::sqrt(hn::ReduceSum(kTag, squares) / static_cast<float>(width) + epsilon);
    for (int64_t j = 0; j < width; j += kLanes) {
      Store(
          hn::MulAdd(Normalised(input + j, moments, width - j), Load(weight + j, width - j), Load(bias + j, width - j)),
          output + j, width - j);
    }
  }
}

void NormaliseRowsBackward(const float* input, const float* weight, const float* moments, const float* gradient,
                           int64_t rows, int64_t width, float* result) {
  for (int64_t i = 0; i < rows; ++i, input += width, gradient += width, result += width, moments += 2) {
    Vector sum = hn::Zero(kTag);
    Vector along = hn::Zero(kTag);
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vector inner = Load(gradient + j, width - j) * Load(weight + j, width - j);
      sum += inner;
      along = hn::MulAdd(inner, Normalised(input + j, moments, width - j), along);
    }
    sum = hn::SumOfLanes(kTag, sum) / Splat(static_cast<float>(width));
    along = hn::SumOfLanes(kTag, along) / Splat(static_cast<float>(width));
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vector inner = Load(gradient + j, width - j) * Load(weight + j, width - j);
      Store(hn::NegMulAdd(along, Normalised(input + j, moments, width - j), inner - sum) * Splat(moments[1]),
            result + j, width - j);
    }
  }
}

// With `kKeeps` it also writes the terms of the sum to `terms`. Returns the sum and the shift of its exponents.
template <bool kKeeps>
HWY_INLINE std::pair<float, float> SumExponentials(const float* row, int64_t count, float scale, float* terms) {
  Vector largest = Splat(row[0]);
  for (int64_t j = 0; j < count; j += kLanes)
    largest = hn::Max(largest,
                      count - j >= kLanes ? hn::LoadU(kTag, row + j) : hn::LoadNOr(largest, kTag, row + j, count - j));
  const float shift = scale * hn::ReduceMax(kTag, largest);
  Vector sum = hn::Zero(kTag);
  ForEachVector(
      count,
      [=](int64_t j, int64_t lanes)
          SLUICE_LAMBDA { return ExpOfNegative(hn::MulSub(Load(row + j, lanes), Splat(scale), Splat(shift))); },
      [&](int64_t j, int64_t lanes, Vector term) SLUICE_LAMBDA {
        sum += First(term, lanes);
        if constexpr (kKeeps) Store(term, terms + j, lanes);
      });
  return {hn::ReduceSum(kTag, sum), shift};
}

float RowLogSumExp(const float* row, int64_t count, float scale) {
  const auto [sum, shift] = SumExponentials<false>(row, count, scale, nullptr);
  return shift + std::log(sum);
}

float RowSoftmax(float* row, int64_t count, float scale) {
  const auto [sum, shift] = SumExponentials<true>(row, count, scale, row);
  const Vector factor = Splat(1 / sum);
  for (int64_t j = 0; j < count; j += kLanes) Store(Load(row + j, count - j) * factor, row + j, count - j);
  return shift + std::log(sum);
}

void ExponentiateRow(float* row, int64_t count, float scale, float shift, float factor) {
  Fill(row, count, [=](int64_t j, int64_t lanes) SLUICE_LAMBDA {
    return ExpOfNegative(hn::MulSub(Load(row + j, lanes), Splat(scale), Splat(shift))) * Splat(factor);
  });
}

void RowSoftmaxBackward(const float* probabilities, float* gradient, int64_t count, float scale) {
  Vector mean = hn::Zero(kTag);
  for (int64_t j = 0; j < count; j += kLanes)
    mean = hn::MulAdd(Load(probabilities + j, count - j), Load(gradient + j, count - j), mean);
  mean = hn::SumOfLanes(kTag, mean);
  for (int64_t j = 0; j < count; j += kLanes) {
    Store(Load(probabilities + j, count - j) * (Load(gradient + j, count - j) - mean) * Splat(scale), gradient + j,
          count - j);
  }
}

}  // namespace sluice::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels {

HWY_EXPORT(ActivateRows);
HWY_EXPORT(ActivateRowsBackward);
HWY_EXPORT(SumColumns);
HWY_EXPORT(SumNormalisedColumns);
HWY_EXPORT(NormaliseRows);
HWY_EXPORT(NormaliseRowsBackward);
HWY_EXPORT(RowLogSumExp);
HWY_EXPORT(RowSoftmax);
HWY_EXPORT(ExponentiateRow);
HWY_EXPORT(RowSoftmaxBackward);

void Activate(Activation kind, const float* input, const float* bias, int64_t rows, int64_t width, float* output) {
  HWY_DYNAMIC_DISPATCH(ActivateRows)(kind, input, bias, rows, width, output);
}

void ActivateBackward(Activation kind, const float* input, const float* bias, const float* gradient, int64_t rows,
                      int64_t width, float* input_gradient) {
  HWY_DYNAMIC_DISPATCH(ActivateRowsBackward)(kind, input, bias, gradient, rows, width, input_gradient);
}

void AddColumnSums(const float* matrix, int64_t stride, int64_t rows, int64_t columns, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumColumns)(matrix, stride, rows, columns, sums);
}

void LayerNorm(const float* input, const float* weight, const float* bias, float epsilon, int64_t rows, int64_t width,
               float* output, float* moments) {
  HWY_DYNAMIC_DISPATCH(NormaliseRows)(input, weight, bias, epsilon, rows, width, output, moments);
}

void LayerNormBackward(const float* input, const float* weight, const float* moments, const float* gradient,
                       int64_t rows, int64_t width, float* input_gradient) {
  HWY_DYNAMIC_DISPATCH(NormaliseRowsBackward)(input, weight, moments, gradient, rows, width, input_gradient);
}

void AddLayerNormWeightGradient(const float* input, const float* moments, const float* gradient, int64_t stride,
                                int64_t rows, int64_t columns, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumNormalisedColumns)(input, moments, gradient, stride, rows, columns, sums);
}

float LogSumExp(const float* row, int64_t count, float scale) {
  return HWY_DYNAMIC_DISPATCH(RowLogSumExp)(row, count, scale);
}

float Softmax(float* row, int64_t count, float scale) { return HWY_DYNAMIC_DISPATCH(RowSoftmax)(row, count, scale); }

void Exponentiate(float* row, int64_t count, float scale, float shift, float factor) {
  HWY_DYNAMIC_DISPATCH(ExponentiateRow)(row, count, scale, shift, factor);
}

void SoftmaxBackward(const float* probabilities, float* gradient, int64_t count, float scale) {
  HWY_DYNAMIC_DISPATCH(RowSoftmaxBackward)(probabilities, gradient, count, scale);
}

}  // namespace sluice::kernels
#endif
