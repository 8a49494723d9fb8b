// Launches the embedded kernels through CUDA's driver. They are device code alone, so they work beside whichever CUDA
// runtime the user's PyTorch brings.

#ifndef SLUICE_NN_KERNELS_CUDA_DRIVER_H_
#define SLUICE_NN_KERNELS_CUDA_DRIVER_H_

#include <cstdint>
#include <string>

namespace sluice::kernels::cuda {

struct Grid {
  int64_t blocks_x;
  int64_t blocks_y;
  int64_t threads;
  int64_t shared_bytes = 0;
};

// Starts the kernel of that name, whose only parameter is `*args`, on the current device. It throws
// std::runtime_error if the driver cannot load or launch it.
void Launch(const char* name, const Grid& grid, const void* args, void* stream);

// Page-locks host memory, so that copies to and from it are asynchronous. Pin() throws std::runtime_error if it cannot.
void Pin(void* memory, size_t bytes);
void Unpin(void* memory);

struct DeviceProperties {
  // Such as "NVIDIA H100 80GB HBM3".
  std::string name;
  // The major number of its compute capability: 8 for Ampere and Ada.
  int generation = 0;
};

// Empty if there is no such device.
const DeviceProperties& PropertiesOf(int device);

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_DRIVER_H_
