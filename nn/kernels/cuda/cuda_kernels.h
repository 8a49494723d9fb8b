#ifndef SLUICE_NN_KERNELS_CUDA_CUDA_KERNELS_H_
#define SLUICE_NN_KERNELS_CUDA_CUDA_KERNELS_H_

#include "sluice/nn/kernels/kernels.h"

namespace sluice::kernels {

// They run on the current device, for SM 75 and newer.
const Kernels& CudaKernels();

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_CUDA_CUDA_KERNELS_H_
