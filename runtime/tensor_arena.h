// An allocator for CPU tensors that suits a training loop.

#ifndef SLUICE_RUNTIME_TENSOR_ARENA_H_
#define SLUICE_RUNTIME_TENSOR_ARENA_H_

#include <cstdint>

namespace sluice {

// Makes the process allocate its larger CPU tensors from an Arena from now on. By default, glibc returns each large
// block to the kernel, and the next microbatch faults the pages in again. If glibc is told to keep the blocks, small
// objects fragment the free space.
void UseTensorArena();

// Makes the allocators return their free memory to the kernel, and then returns the process's resident bytes.
int64_t ResidentBytesInUse();

}  // namespace sluice

#endif  // SLUICE_RUNTIME_TENSOR_ARENA_H_
