// Every CUDA kernel, as one module.

#include "sluice/nn/kernels/cuda/activation.cuh"
#include "sluice/nn/kernels/cuda/column_sums.cuh"
#include "sluice/nn/kernels/cuda/cross_entropy.cuh"
#include "sluice/nn/kernels/cuda/dequantize.cuh"
#include "sluice/nn/kernels/cuda/embedding.cuh"
#include "sluice/nn/kernels/cuda/experts.cuh"
#include "sluice/nn/kernels/cuda/norm.cuh"
#include "sluice/nn/kernels/cuda/optimizer.cuh"
#include "sluice/nn/kernels/cuda/paged_attention.cuh"
#include "sluice/nn/kernels/cuda/rope.cuh"
