#include "sluice/nn/backend/matmul.h"

#include <cmath>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/full.h"
#include "ATen/ops/randint.h"
#include "sluice/base/testing.h"
#include "sluice/nn/backend/testing.h"

namespace sluice {
namespace {

using MatmulTest = EveryTargetTest;

INSTANTIATE_TEST_SUITE_P(Targets, MatmulTest, EveryTarget());

TEST_P(MatmulTest, BothLibrariesAreExactOnSmallIntegersInEveryLayout) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto layouts = [&](int64_t rows, int64_t columns) {
    const auto draw = [&](int64_t height, int64_t width) {
      return at::randint(-4, 5, {height, width}, generator, at::kFloat);
    };
    return std::vector{draw(rows, columns), draw(columns, rows).t(), draw(rows, columns + 3).slice(1, 3),
                       draw(rows, 2 * columns).slice(1, 0, {}, 2), draw(1, columns).expand({rows, columns})};
  };
  for (const auto& [rows, inner, columns] :
       {std::array{131, 197, 173}, {1, 600, 300}, {601, 530, 70}, {14, 700, 1030}, {3, 5, 7}, {4, 0, 3}}) {
    for (const at::Tensor& a : layouts(rows, inner)) {
      for (const at::Tensor& b : layouts(inner, columns)) {
        const at::Tensor expected = a.mm(b);
        for (const MatmulLibrary library : {MatmulLibrary::kAten, MatmulLibrary::kOwn}) {
          const at::Tensor out = at::full({rows, columns}, NAN);
          Matmul(out, a, b, {.library = library});
          EXPECT_TRUE(out.equal(expected));
          Matmul(out, a, b, {.added = out, .library = library});
          EXPECT_TRUE(out.equal(expected.mul(2)));
          const at::Tensor bias = at::randint(9, {columns}, generator, at::kFloat);
          Matmul(out, a, b, {.added = bias, .library = library});
          EXPECT_TRUE(out.equal(expected.add(bias)));
        }
      }
    }
  }
}

// Each result is a sum of up to 270 values of ±1, which bf16 and fp16 hold exactly with these seeds.
TEST_P(MatmulTest, SixteenBitFactorsAccumulateIntoSomeColumnsOfEitherWidth) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor a = at::randint(-1, 2, {19, 270}, generator, dtype);
    const at::Tensor b = at::randint(-1, 2, {270, 77}, generator, dtype);
    const at::Tensor expected = a.to(at::kFloat).mm(b.to(at::kFloat)).mul(2).add(3);
    for (const at::Tensor& right : {b, b.t().contiguous().t()}) {
      for (const MatmulLibrary library : {MatmulLibrary::kAten, MatmulLibrary::kOwn}) {
        for (const at::ScalarType result : {dtype, at::kFloat}) {
          const at::Tensor whole = at::full({19, 80}, 3, result);
          const at::Tensor out = whole.slice(1, 3);
          Matmul(out, a, right, {out, 2, library});
          EXPECT_TRUE(out.to(at::kFloat).equal(expected));
          EXPECT_TRUE(whole.slice(1, 0, 3).eq(3).all().item<bool>());
        }
      }
    }
  }
}

TEST_P(MatmulTest, ShapesThatDoNotFitThrow) {
  const at::Tensor square = at::full({200, 200}, 1.0F);
  EXPECT_THROW(Matmul(square.clone(), square, square.slice(0, 1), {.library = MatmulLibrary::kOwn}), c10::Error);
}

}  // namespace
}  // namespace sluice
