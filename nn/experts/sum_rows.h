// Moves rows between the order of the tokens and the order of the experts, with a fixed order for every sum.

#ifndef SLUICE_NN_EXPERTS_SUM_ROWS_H_
#define SLUICE_NN_EXPERTS_SUM_ROWS_H_

#include "ATen/core/Tensor.h"

namespace sluice {

// Returns a row for each row of the int32 matrix `indices`: the sum of the rows of the matrix `source` that it lists,
// where -1 stands for zeros. `inverse` lists in the same way, for each row of `source`, the results that it goes into.
at::Tensor SumRows(const at::Tensor& source, const at::Tensor& indices, const at::Tensor& inverse);

}  // namespace sluice

#endif  // SLUICE_NN_EXPERTS_SUM_ROWS_H_
