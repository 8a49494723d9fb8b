// Prints one core's best rate on square float32 matrix products, in GFLOP/s: ATen's, our kernel's, and last the higher.
#include <algorithm>
#include <iostream>

#include "ATen/Parallel.h"
#include "ATen/ops/randn.h"
#include "sluice/base/clock.h"
#include "sluice/nn/backend/matmul.h"

int main() {
  at::set_num_threads(1);
  double peak = 0;
  for (const sluice::MatmulLibrary library : {sluice::MatmulLibrary::kAten, sluice::MatmulLibrary::kOwn}) {
    double best = 0;
    for (const int64_t size : {384, 768, 1536}) {
      const at::Tensor matrices = at::randn({3, size, size});
      for (const absl::Duration first = sluice::MonotonicNow();
           sluice::MonotonicNow() - first < absl::Milliseconds(300);) {
        const absl::Duration start = sluice::MonotonicNow();
        sluice::Matmul(matrices[0], matrices[1], matrices[2], {.library = library});
        best = std::max(best, static_cast<double>(2 * size * size * size) /
                                  absl::ToDoubleNanoseconds(sluice::MonotonicNow() - start));
      }
    }
    std::cout << best << " ";
    peak = std::max(peak, best);
  }
  std::cout << peak << "\n";
}
