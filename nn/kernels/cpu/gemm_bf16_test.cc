#include "sluice/nn/kernels/cpu/gemm_bf16.h"

#include <array>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/base.h"
#include "hwy/targets.h"

namespace sluice::kernels::cpu {
namespace {

// A matrix of small integers, so that fp32 sums are exact in any order. All rows but the last are padded.
template <typename Element>
class RandomMatrix {
 public:
  RandomMatrix(int64_t rows, int64_t columns, bool transposed, std::mt19937& random)
      : transposed_(transposed),
        stride_((transposed ? rows : columns) + 3),
        values_((transposed ? columns : rows) * stride_ - 3) {
    for (Element& value : values_) value = hwy::ConvertScalarTo<Element>(static_cast<float>(random() % 9) - 4);
  }

  Element& at(int64_t row, int64_t column) {
    return values_[transposed_ ? column * stride_ + row : row * stride_ + column];
  }
  float Get(int64_t row, int64_t column) { return hwy::ConvertScalarTo<float>(at(row, column)); }
  Operand operand() const {
    return {values_.data(), stride_, transposed_, sizeof(Element) == 2 ? DType::kBFloat16 : DType::kFloat};
  }
  bool operator==(const RandomMatrix& other) const = default;

 private:
  bool transposed_;
  int64_t stride_;
  std::vector<Element> values_;
};

// Runs the matmul with nothing added, with a bias and accumulating.
template <typename Result>
void ExpectExact(RandomMatrix<hwy::bfloat16_t>& a, RandomMatrix<hwy::bfloat16_t>& b, std::array<int, 3> sizes,
                 const std::vector<float>& sums, std::mt19937& random) {
  const auto [rows, inner, columns] = sizes;
  RandomMatrix<Result> bias(1, columns, false, random);
  for (const int mode : {0, 1, 2}) {
    RandomMatrix<Result> out(rows, columns, false, random);
    RandomMatrix<Result> expected = out;
    for (int i = 0; i < rows * columns; ++i) {
      const float added = std::array{0.0F, bias.Get(0, i % columns), out.Get(i / columns, i % columns)}[mode];
      expected.at(i / columns, i % columns) = hwy::ConvertScalarTo<Result>(added + 0.5F * sums[i]);
    }
    Operand added = std::array{Operand{}, bias.operand(), out.operand()}[mode];
    if (mode == 1) added.stride = 0;
    GemmBf16({rows, columns, inner, a.operand(), b.operand(), out.operand(), added, 0.5F});
    EXPECT_TRUE(out == expected) << rows << " x " << inner << " x " << columns << ", mode " << mode;
  }
}

// Every processor runs the SSE2 target, and Zen 4 and later also run the AVX512-BF16 instruction.
TEST(GemmBf16Test, IsExactAndRoundsOnceInEveryLayout) {
  std::mt19937 random(1);
  for (const std::array sizes :
       {std::array{1, 1, 1}, {13, 7, 17}, {25, 34, 47}, {7, 1025, 65}, {770, 3, 9}, {2, 1026, 2050}}) {
    const auto [rows, inner, columns] = sizes;
    for (const int layout : {0, 1, 2, 3}) {
      RandomMatrix<hwy::bfloat16_t> a(rows, inner, layout % 2 != 0, random);
      RandomMatrix<hwy::bfloat16_t> b(inner, columns, layout / 2 != 0, random);
      std::vector<float> sums(static_cast<size_t>(rows) * columns);
      for (int i = 0; i < rows * columns; ++i) {
        for (int k = 0; k < inner; ++k) sums[i] += a.Get(i / columns, k) * b.Get(k, i % columns);
      }
      for (const int64_t targets : {int64_t{HWY_SSE2}, int64_t{0}}) {
        hwy::SetSupportedTargetsForTest(targets);
        ExpectExact<float>(a, b, sizes, sums, random);
        ExpectExact<hwy::bfloat16_t>(a, b, sizes, sums, random);
      }
    }
  }
}

}  // namespace
}  // namespace sluice::kernels::cpu
