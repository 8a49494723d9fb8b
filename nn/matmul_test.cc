#include "sluice/nn/matmul.h"

#include <cmath>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/full.h"
#include "ATen/ops/randint.h"
#include "sluice/base/testing.h"
#include "sluice/nn/testing.h"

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
       {std::array{131, 197, 173}, {1, 600, 300}, {601, 530, 70}, {3, 5, 7}, {4, 0, 3}}) {
    for (const at::Tensor& a : layouts(rows, inner)) {
      for (const at::Tensor& b : layouts(inner, columns)) {
        const at::Tensor expected = a.mm(b);
        for (const MatmulLibrary library : {MatmulLibrary::kAten, MatmulLibrary::kOwn}) {
          const at::Tensor out = at::full({rows, columns}, NAN);
          Matmul(out, a, b, {}, library);
          EXPECT_TRUE(out.equal(expected));
          Matmul(out, a, b, out, library);
          EXPECT_TRUE(out.equal(expected.mul(2)));
          const at::Tensor bias = at::randint(9, {columns}, generator, at::kFloat);
          Matmul(out, a, b, bias, library);
          EXPECT_TRUE(out.equal(expected.add(bias)));
        }
      }
    }
  }
}

TEST_P(MatmulTest, ShapesThatDoNotFitThrow) {
  const at::Tensor square = at::full({200, 200}, 1.0F);
  EXPECT_THROW(Matmul(square.clone(), square, square.slice(0, 1), {}, MatmulLibrary::kOwn), c10::Error);
}

}  // namespace
}  // namespace sluice
