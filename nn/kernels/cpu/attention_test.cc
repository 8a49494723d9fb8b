#include "sluice/nn/kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace sluice::kernels::cpu {
namespace {

struct Shape {
  int64_t length;
  int64_t head_dim;
  int64_t heads;
  int64_t window;
};

constexpr float kScale = 0.3F;

// A tensor of [length, heads, head_dim], with a gap after each token that nothing may read or write.
template <typename Float>
struct Tensor {
  Tensor(const Shape& shape, int64_t heads)
      : head_dim(shape.head_dim), stride(heads * head_dim + 1), data(shape.length * stride) {
    for (int64_t token = 1; token <= shape.length; ++token) data[token * stride - 1] = NAN;
  }

  Float* At(int64_t token, int64_t head = 0) { return &data[token * stride + head * head_dim]; }
  Heads View() { return {data.data(), stride, head_dim}; }

  int64_t head_dim;
  int64_t stride;
  std::vector<Float> data;
};

template <typename Float>
struct Operands {
  explicit Operands(const Shape& s) : output(s, s.heads), queries(s, s.heads), keys(s, 1), values(s, 1) {}

  std::vector<Tensor<Float>*> All() { return {&output, &queries, &keys, &values}; }

  Tensor<Float> output, queries, keys, values;
};

// Returns the output and the three gradients. `given.output` is the output's gradient.
Operands<double> Reference(const Shape& shape, Operands<float>& given) {
  Operands<double> result(shape);
  const auto dot = [&](const float* a, const float* b) {
    double sum = 0;
    for (int64_t j = 0; j < shape.head_dim; ++j) sum += double{a[j]} * b[j];
    return sum;
  };
  const auto add = [&](double* to, double factor, const float* row) {
    for (int64_t j = 0; j < shape.head_dim; ++j) to[j] += factor * row[j];
  };
  for (int64_t i = 0; i < shape.length * shape.heads; ++i) {
    const int64_t query = i / shape.heads;
    const int64_t head = i % shape.heads;
    const int64_t first = std::max<int64_t>(0, query + 1 - shape.window);
    const float* const outer = given.output.At(query, head);
    std::vector<double> terms(query + 1);
    double total = 0;
    double mean = 0;
    for (int64_t key = first; key <= query; ++key) {
      total += terms[key] = std::exp(kScale * dot(given.queries.At(query, head), given.keys.At(key)));
      mean += terms[key] * dot(outer, given.values.At(key));
    }
    for (int64_t key = first; key <= query; ++key) {
      const double weight = terms[key] / total;
      const double of_score = kScale * weight * (dot(outer, given.values.At(key)) - mean / total);
      add(result.output.At(query, head), weight, given.values.At(key));
      add(result.queries.At(query, head), of_score, given.keys.At(key));
      add(result.keys.At(key), of_score, given.queries.At(query, head));
      add(result.values.At(key), weight, outer);
    }
  }
  return result;
}

Operands<float> Compute(const Shape& shape, Operands<float>& given) {
  Operands<float> result(shape);
  std::vector<float> log_sums(shape.heads * shape.length);
  const AttentionGroup group{DType::kFloat, given.queries.View(), given.keys.View(), given.values.View(),
                             shape.heads,   shape.length,         shape.head_dim,    kScale,
                             shape.window,  log_sums.data(),      shape.length};
  Attend(group, result.output.View());
  AttendBackward(group, {given.output.View(), result.queries.View(), result.keys.View(), result.values.View()});
  return result;
}

// The lengths and windows end on both sides of a vector, a block of queries and a run of keys.
TEST(CpuAttentionTest, EveryTargetMatchesDoublePrecision) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<Shape> shapes = {{1, 1, 1, 1}, {330, 20, 2, 330}, {400, 8, 1, 290}, {70, 130, 2, 1000}};
  for (const int64_t length : {3, 16, 17, 63, 64, 65, 71, 135}) {
    for (const int64_t window : {1, 2, 7, 15, 16, 17, 64, 66, 135})
      shapes.push_back({length, 5 + window % 3, 2, window});
  }
  for (const Shape& shape : shapes) {
    Operands<float> given(shape);
    Operands<float> poison(shape);
    for (Tensor<float>* tensor : given.All()) {
      for (float& value : tensor->data) value += normal(random);
    }
    for (Tensor<float>* tensor : poison.All()) std::ranges::fill(tensor->data, NAN);
    Operands<double> expected = Reference(shape, given);
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      SCOPED_TRACE(testing::Message() << hwy::TargetName(target) << ", length " << shape.length << ", window "
                                      << shape.window);
      hwy::SetSupportedTargetsForTest(target);
      // This leaves NaN wherever a later call could read scratch memory that it has not written.
      Compute({shape.length, shape.head_dim, shape.heads, shape.length}, poison);
      Operands<float> actual = Compute(shape, given);
      hwy::SetSupportedTargetsForTest(0);
      for (int part = 0; part < 4; ++part) {
        const std::vector<float>& values = actual.All()[part]->data;
        for (size_t i = 0; const double wanted : expected.All()[part]->data) {
          const float value = values[i++];
          ASSERT_TRUE(std::isnan(wanted) ? std::isnan(value) : std::abs(value - wanted) < 1e-4)
              << "part " << part << ", element " << i - 1 << ": " << value << " for " << wanted;
        }
      }
    }
  }
}

}  // namespace
}  // namespace sluice::kernels::cpu
