// A parallel loop on LibTorch's intra-op thread pool.

#ifndef SLUICE_NN_BACKEND_PARALLEL_FOR_H_
#define SLUICE_NN_BACKEND_PARALLEL_FOR_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace sluice {

// Calls `body` on ranges that cover [0, count), on LibTorch's threads. Each range starts at a multiple of `grain`.
void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t start, int64_t end)> body);

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_PARALLEL_FOR_H_
