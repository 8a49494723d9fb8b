#include "sluice/nn/kernels/cpu/paged_attention.h"

#include <algorithm>
#include <vector>

#include "sluice/nn/kernels/cpu/elementwise.h"
#include "sluice/nn/kernels/cpu/softmax.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/paged_attention.cc"
#include "hwy/foreach_target.h"
// This include must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

// How many tokens ahead the cache is prefetched. Its rows are too far apart for the processor to do that by itself.
constexpr int32_t kAhead = 8;

// Returns `count` elements from `index` as fp32: where they lie, or else cast into `room`.
const float* InFloat(DType dtype, const void* data, int64_t index, int64_t count, float* room) {
  if (dtype == DType::kFloat) return static_cast<const float*>(data) + index;
  CastToFloat(dtype, static_cast<const uint16_t*>(data) + index, count, room);
  return room;
}

HWY_INLINE float Dot(const float* a, const float* b, int64_t count) {
  Vector sum = hn::Zero(kTag);
  for (int64_t j = 0; j < count; j += kLanes) sum = hn::MulAdd(Load(a + j, count - j), Load(b + j, count - j), sum);
  return hn::ReduceSum(kTag, sum);
}

HWY_INLINE void AddScaled(const float* row, float factor, int64_t count, float* sum) {
  for (int64_t j = 0; j < count; j += kLanes)
    Store(hn::MulAdd(Load(row + j, count - j), Splat(factor), Load(sum + j, count - j)), sum + j, count - j);
}

}  // namespace

void AttendToPages(const PagedAttention& args, int64_t index, int64_t kv_head) {
  const PagedAttention::Sequence sequence = args.sequences[index];
  const int32_t first = sequence.FirstSeen(args.window);
  const int64_t keys = sequence.length - first;
  const int64_t size = args.head_dim;
  const int64_t width = args.group_size * size;
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), 2 * width + size + (args.group_size + 1) * keys));
  float* const sums = scratch.data() + width;
  float* const room = sums + width;
  float* const scores = room + size;
  const float* const queries =
      InFloat(args.dtype, args.queries, index * args.query_stride + kv_head * width, width, scratch.data());
  const auto read = [&](int32_t key, int64_t head) {
    const auto start = [&](int32_t position) {
      return (sequence.Slot(args.pages, position) * 2 * args.kv_heads + head) * size;
    };
    const char* const later = static_cast<const char*>(args.cache) +
                              start(std::min(first + key + kAhead, sequence.length - 1)) * SizeOf(args.dtype);
    for (int64_t byte = 0; byte < size * SizeOf(args.dtype); byte += 64) __builtin_prefetch(later + byte);
    return InFloat(args.dtype, args.cache, start(first + key), size, room);
  };

  for (int32_t key = 0; key < keys; ++key) {
    const float* const row = read(key, kv_head);
    for (int64_t i = 0; i < args.group_size; ++i)
      scores[i * keys + key] = args.scale * Dot(queries + i * size, row, size);
  }
  for (int64_t i = 0; i < args.group_size; ++i) {
    if (args.soft_cap != 0) cpu::SoftCap(scores + i * keys, keys, args.soft_cap, scores + args.group_size * keys);
    cpu::Softmax(scores + i * keys, keys, 1);
  }
  std::fill_n(sums, width, 0);
  for (int32_t key = 0; key < keys; ++key) {
    const float* const row = read(key, args.kv_heads + kv_head);
    for (int64_t i = 0; i < args.group_size; ++i) AddScaled(row, scores[i * keys + key], size, sums + i * size);
  }
  const int64_t place = (index * args.kv_heads + kv_head) * width;
  if (args.dtype != DType::kFloat)
    return CastFromFloat(args.dtype, sums, width, static_cast<uint16_t*>(args.result) + place);
  std::copy_n(sums, width, static_cast<float*>(args.result) + place);
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(AttendToPages);

void AttendToPages(const PagedAttention& args, int64_t sequence, int64_t kv_head) {
  HWY_DYNAMIC_DISPATCH(AttendToPages)(args, sequence, kv_head);
}

}  // namespace sluice::kernels::cpu
#endif
