#include "sluice/nn/backend/parallel_for.h"

#include <algorithm>

#include "ATen/Parallel.h"
#include "ATen/TensorIterator.h"
#include "ATen/core/Tensor.h"
#include "ATen/ops/empty.h"

namespace sluice {

void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= grain || at::get_num_threads() == 1) return body(0, count);
  // at::parallel_for() would compile OpenMP calls into this file, and so link a runtime that need not be LibTorch's. A
  // TensorIterator's loop runs inside LibTorch.
  const at::Tensor pieces = at::empty({(count + grain - 1) / grain}, at::kByte);
  at::TensorIteratorConfig().add_output(pieces).add_input(pieces).build().for_each(
      [&](char** data, const int64_t*, int64_t size, int64_t /*outer*/) {
        const int64_t first = data[0] - static_cast<const char*>(pieces.const_data_ptr());
        body(first * grain, std::min(count, (first + size) * grain));
      },
      /*grain_size=*/1);
}

}  // namespace sluice
