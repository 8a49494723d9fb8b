#include "sluice/nn/kernels/cpu/optimizer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "sluice/nn/kernels/master.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/optimizer.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

// Updates the `count` fp32 weights in `values`, whose gradients and state begin at element `start` of `update`.
void StepFloats(Update update, int64_t start, int64_t count, float* values) {
  const Vector divisor = Splat(static_cast<float>(*update.divisor));
  for (int64_t j = 0; j < count; j += kLanes) {
    const int64_t left = count - j;
    const int64_t i = start + j;
    const Vector gradient = Load(update.gradients + i, left) / divisor;
    Store(hn::Zero(kTag), update.gradients + i, left);
    const Vector value = Load(values + j, left);
    const Vector old_first = update.first == nullptr ? hn::Zero(kTag) : Load(update.first + i, left);
    Vector first;
    if (update.second != nullptr) {
      first = hn::MulAdd(gradient - old_first, Splat(update.one_minus_beta1), old_first);
      const Vector second = hn::MulAdd(gradient * gradient, Splat(update.one_minus_beta2),
                                       Load(update.second + i, left) * Splat(update.beta2));
      const Vector change =
          Splat(update.lr) * first / hn::MulAdd(hn::Sqrt(second), Splat(update.correction), Splat(update.epsilon));
      Store(second, update.second + i, left);
      Store(hn::MulSub(value, Splat(update.decay), change), values + j, left);
    } else {
      first = hn::MulAdd(old_first, Splat(update.momentum), hn::MulAdd(value, Splat(update.decay), gradient));
      Store(hn::NegMulAdd(first, Splat(update.lr), value), values + j, left);
    }
    if (update.first != nullptr) Store(first, update.first + i, left);
  }
}

void SplitMasters(const float* masters, int64_t count, uint16_t* values, uint16_t* remainders) {
  for (int64_t j = 0; j < count; ++j) {
    const MasterHalves halves = SplitMaster(std::bit_cast<uint32_t>(masters[j]));
    values[j] = halves.value;
    remainders[j] = halves.remainder;
  }
}

void JoinMasters(const uint16_t* values, const uint16_t* remainders, int64_t count, float* masters) {
  for (int64_t j = 0; j < count; ++j) masters[j] = std::bit_cast<float>(JoinMaster({values[j], remainders[j]}));
}

}  // namespace

float Norm(const float* values, int64_t count) {
  Vector squares = hn::Zero(kTag);
  for (int64_t j = 0; j < count; j += kLanes) {
    const Vector value = Load(values + j, count - j);
    squares = hn::MulAdd(value, value, squares);
  }
  return std::sqrt(hn::ReduceSum(kTag, squares));
}

void Step(const Update& update, int64_t start, int64_t end) {
  if (std::isnan(*update.divisor)) return std::fill(update.gradients + start, update.gradients + end, 0.0F);
  if (update.remainders == nullptr)
    return StepFloats(update, start, end - start, static_cast<float*>(update.values) + start);
  constexpr int64_t kTile = 1024;
  float masters[kTile];
  for (int64_t i = start; i < end; i += kTile) {
    const int64_t count = std::min(kTile, end - i);
    uint16_t* const values = static_cast<uint16_t*>(update.values) + i;
    JoinMasters(values, update.remainders + i, count, masters);
    StepFloats(update, i, count, masters);
    SplitMasters(masters, count, values, update.remainders + i);
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Norm);
HWY_EXPORT(Step);

float Norm(const float* values, int64_t count) { return HWY_DYNAMIC_DISPATCH(Norm)(values, count); }

void Step(const Update& update, int64_t start, int64_t end) { HWY_DYNAMIC_DISPATCH(Step)(update, start, end); }

}  // namespace sluice::kernels::cpu
#endif
