#ifndef SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_
#define SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_

#include <optional>
#include <string_view>

#include "c10/core/ScalarType.h"

namespace sluice {

// The data sheet's dense FLOP/s for matmuls in bf16 or fp16 with fp32 sums, of the GPU that CUDA calls `name`. Unset
// for a GPU that is not listed, and for fp32.
std::optional<double> PeakFlops(std::string_view name, c10::ScalarType precision);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_
