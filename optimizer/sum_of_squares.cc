#include "sluice/optimizer/sum_of_squares.h"

#include <cmath>
#include <vector>

#include "ATen/ops/linalg_vector_norm.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/kernels/square_bins.h"

namespace sluice {

void AddSquares(const at::Tensor& values, const at::Tensor& bins) {
  constexpr int64_t kBlock = kernels::SumOfSquares::kBlock;
  const kernels::Kernels* backend = values.scalar_type() == at::kFloat ? KernelsFor(values) : nullptr;
  if (backend != nullptr) {
    return RunKernel(
        *backend, values,
        kernels::SumOfSquares{values.numel() / kBlock, Address<float>(values), static_cast<uint64_t*>(Address(bins))});
  }
  // The reference implementation. It pads to kFewestRows, because a GPU sums a row in another order if there are few.
  constexpr int64_t kFewestRows = 16;
  at::Tensor blocks = values.view({-1, kBlock});
  if (blocks.size(0) < kFewestRows) {
    blocks = values.new_zeros({kFewestRows, kBlock});
    blocks.view(-1).narrow(0, 0, values.numel()).copy_(values);
  }
  const at::Tensor norms =
      at::linalg_vector_norm(blocks, 2, 1, /*keepdim=*/false, c10::promoteTypes(values.scalar_type(), at::kFloat));
  const at::Tensor bits = norms.to(at::kFloat).view(at::kInt).to(at::kLong);
  const at::Tensor exponents = bits.bitwise_right_shift(23).bitwise_and_(0xff);
  const at::Tensor mantissas = bits.bitwise_and(0x7fffff).add_(exponents.ne(0), 0x800000);
  bins.index_add_(0, exponents, mantissas.square().bitwise_right_shift_(kernels::kDroppedBits));
}

at::Tensor BinUnits() {
  std::vector<double> units(kernels::kSquareBins, INFINITY);
  for (int bin = 0; bin + 1 < kernels::kSquareBins; ++bin) units[bin] = std::ldexp(1.0, kernels::BinExponent(bin));
  return at::tensor(units, at::kDouble);
}

at::Tensor TotalOfSquares(const at::Tensor& bins, const at::Tensor& units) {
  return units.masked_fill(bins.eq(0), 0).mul_(bins).sum();
}

}  // namespace sluice
