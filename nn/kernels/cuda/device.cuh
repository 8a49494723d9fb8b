// What the CUDA kernels share: vector loads and stores, and reductions in a fixed order.
//
// The kernels use only the few CUDA built-ins that tests/fake_gpu/emulated_kernels.cc defines for the CPU.

#ifndef SLUICE_NN_KERNELS_CUDA_DEVICE_CUH_
#define SLUICE_NN_KERNELS_CUDA_DEVICE_CUH_

#include <cmath>
#include <cstdint>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "sluice/nn/kernels/args.h"
#include "sluice/nn/kernels/cuda/grid.h"

#ifdef __CUDACC__
#define SLUICE_DEVICE __device__ __forceinline__
// Arrays stay in registers only if the loops over them are unrolled.
#define SLUICE_UNROLL _Pragma("unroll")
// Starts the definition of a kernel, which the host finds by its name.
#define SLUICE_KERNEL(name, Args, max_threads) \
  extern "C" __global__ void __launch_bounds__(max_threads) name(const __grid_constant__ Args args)

template <typename T>
SLUICE_DEVICE T* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}
#endif

namespace sluice::kernels::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

// How each dtype's bits turn into a float, and back with rounding to nearest even.
struct Float32 {
  using Bits = uint32_t;
  static SLUICE_DEVICE float Decode(uint32_t bits) { return __uint_as_float(bits); }
  static SLUICE_DEVICE uint32_t Encode(float value) { return __float_as_uint(value); }
};

struct BFloat16 {
  using Bits = uint16_t;
  static SLUICE_DEVICE float Decode(uint32_t bits) { return __uint_as_float(bits << 16); }
  static SLUICE_DEVICE uint32_t Encode(float value) { return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x; }
};

struct Float16 {
  using Bits = uint16_t;
  static SLUICE_DEVICE float Decode(uint32_t bits) { return __half2float(__half_raw{static_cast<uint16_t>(bits)}); }
  static SLUICE_DEVICE uint32_t Encode(float value) { return __half_raw(__float2half_rn(value)).x; }
};

// Calls `body` with an object of the type for `dtype`.
template <typename Body>
SLUICE_DEVICE void WithType(DType dtype, const Body& body) {
  if (dtype == DType::kBFloat16) return body(BFloat16());
  if (dtype == DType::kHalf) return body(Float16());
  body(Float32());
}

// kPack consecutive elements, as they lie in memory. They are decoded only when they are read, so that several loads
// can be in flight at once.
template <typename T>
class Pack {
 public:
  // Reads from element `index` of `data`. Of the elements, only the first `count` are touched, and the rest are zero.
  static SLUICE_DEVICE Pack Load(const void* data, int64_t index, int64_t count) {
    Pack pack;
    if (count <= 0) return pack;
    const Bits* from = static_cast<const Bits*>(data) + index;
    if (IsWhole(from, count)) {
      SLUICE_UNROLL for (int i = 0; i < kWords; i += 4) {
        const uint4 loaded = reinterpret_cast<const uint4*>(from)[i / 4];
        pack.words_[i] = loaded.x;
        pack.words_[i + 1] = loaded.y;
        pack.words_[i + 2] = loaded.z;
        pack.words_[i + 3] = loaded.w;
      }
    } else {
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        if (i < count) pack.SetBits(i, from[i]);
      }
    }
    return pack;
  }

  // Writes the first `count` elements, from element `index` of `data`. With `kStreaming`, the L2 cache evicts them
  // first.
  template <bool kStreaming = false>
  SLUICE_DEVICE void Store(void* data, int64_t index, int64_t count) const {
    if (count <= 0) return;
    Bits* to = static_cast<Bits*>(data) + index;
    if (IsWhole(to, count)) {
      SLUICE_UNROLL for (int i = 0; i < kWords; i += 4) {
        uint4* const place = reinterpret_cast<uint4*>(to) + i / 4;
        const uint4 stored = {words_[i], words_[i + 1], words_[i + 2], words_[i + 3]};
        kStreaming ? __stcs(place, stored) : static_cast<void>(*place = stored);
      }
    } else {
      SLUICE_UNROLL for (int i = 0; i < kPack; ++i) {
        if (i < count) to[i] = static_cast<Bits>(bits(i));
      }
    }
  }

  SLUICE_DEVICE float operator[](int i) const { return T::Decode(bits(i)); }
  SLUICE_DEVICE void Set(int i, float value) { SetBits(i, T::Encode(value)); }

  SLUICE_DEVICE uint32_t bits(int i) const { return words_[i / kPerWord] >> Shift(i) & kMask; }
  SLUICE_DEVICE void SetBits(int i, uint32_t bits) {
    words_[i / kPerWord] = (words_[i / kPerWord] & ~(kMask << Shift(i))) | bits << Shift(i);
  }

 private:
  using Bits = typename T::Bits;
  static constexpr int kPerWord = 4 / sizeof(Bits);
  static constexpr int kWords = kPack / kPerWord;
  static constexpr uint32_t kMask = kPerWord == 1 ? 0xffffffffU : 0xffffU;

  static SLUICE_DEVICE int Shift(int i) { return i % kPerWord * 16; }
  static SLUICE_DEVICE bool IsWhole(const void* address, int64_t count) {
    return count >= kPack && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0;
  }

  uint32_t words_[kWords] = {};
};

using Floats = Pack<Float32>;

struct Plus {
  static constexpr float kIdentity = 0;
  static SLUICE_DEVICE float Combine(float a, float b) { return a + b; }
};

struct Maximum {
  static constexpr float kIdentity = -INFINITY;
  static SLUICE_DEVICE float Combine(float a, float b) { return fmaxf(a, b); }
};

// Combines the values of the lanes whose numbers differ only in the bits from `first` to just below `end`, which are
// powers of two. All lanes of the warp must call it, and each gets its own group's result.
template <typename Op>
SLUICE_DEVICE float WarpReduce(float value, int first = 1, int end = kWarp) {
  for (int bit = first; bit < end; bit *= 2) value = Op::Combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

// All threads of the block must call it, and each gets the result. It needs kWarp floats of shared memory.
template <typename Op>
SLUICE_DEVICE float BlockReduce(float value) {
  value = WarpReduce<Op>(value);
  if (blockDim.x == kWarp) return value;
  float* by_warp = SharedMemory<float>();
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarp ? by_warp[lane] : Op::kIdentity;
  // The next reduction writes to the same place.
  __syncthreads();
  return WarpReduce<Op>(value);
}

// Where this thread's first pack starts in a row, and how far apart its packs are, if one block handles the row.
SLUICE_DEVICE int64_t FirstColumn() { return static_cast<int64_t>(threadIdx.x) * kPack; }
SLUICE_DEVICE int64_t ColumnStride() { return static_cast<int64_t>(blockDim.x) * kPack; }
// Where this thread's only pack starts, if the grid's second dimension spreads over the row.
SLUICE_DEVICE int64_t OwnColumn() { return blockIdx.y * ColumnStride() + FirstColumn(); }

}  // namespace sluice::kernels::cuda

#endif  // SLUICE_NN_KERNELS_CUDA_DEVICE_CUH_
