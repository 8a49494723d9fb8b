// The peak FLOP/s of known GPUs, which is the denominator of model FLOPs utilisation (MFU).

#ifndef SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_
#define SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_

#include <optional>
#include <string_view>

#include "c10/core/ScalarType.h"

namespace sluice {

// Returns the data sheet's dense FLOP/s for bf16 or fp16 matmuls with fp32 accumulation, for the GPU that CUDA calls
// `name`. Returns nullopt for a GPU that is not listed, and for fp32.
std::optional<double> PeakFlops(std::string_view name, c10::ScalarType precision);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_PEAK_FLOPS_H_
