// Runs CUDA kernels on the CPU. Each thread of a block is a fiber, which is switched out at __syncthreads() and at a
// warp shuffle. A warp runs on to its next barrier before the next warp starts, so a missing barrier changes the
// result.

#ifndef SLUICE_TESTS_FAKE_GPU_EMULATOR_H_
#define SLUICE_TESTS_FAKE_GPU_EMULATOR_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace sluice::fake_gpu {

struct Index {
  unsigned x = 0;
  unsigned y = 0;
};

struct EmulatedKernel {
  void (*run)(const void* args);
  std::vector<const void*> (*pointers_in)(const void* args);
  unsigned max_threads;
};

// Returns true.
bool RegisterKernel(const std::string& name, const EmulatedKernel& kernel);
// Null if there is none of that name.
const EmulatedKernel* FindKernel(const std::string& name);

// Shared memory starts as NaN in each block, and is exactly as large as was asked for.
void Emulate(const EmulatedKernel& kernel, const void* args, Index grid, unsigned threads, size_t shared_bytes);

// What a kernel's thread sees and calls.
struct ThreadState {
  Index thread;
  Index block;
  Index block_size;
  Index grid_size;
  void* shared_memory = nullptr;
};
extern ThreadState running_thread;

// `place` is where the barrier stands in the source.
void Barrier(const char* place);
float ShuffleXor(float value, int bits);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_EMULATOR_H_
