// An allocator for CPU tensors that suits a training loop.

#ifndef SLUICE_RUNTIME_TENSOR_ARENA_H_
#define SLUICE_RUNTIME_TENSOR_ARENA_H_

#include <cstdint>

namespace sluice {

// From now on, the process's larger CPU tensors come from an Arena. Left to itself, glibc hands each of them back to
// the kernel, and the next microbatch faults the pages in again. Told to keep them, it lets small objects break up the
// gaps.
void UseTensorArena();

// The process's resident memory, once the allocators have handed back what is free.
int64_t ResidentBytesInUse();

}  // namespace sluice

#endif  // SLUICE_RUNTIME_TENSOR_ARENA_H_
