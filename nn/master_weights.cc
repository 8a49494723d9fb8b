#include "sluice/nn/master_weights.h"

#include <cmath>

namespace sluice {
namespace {

// Conversions go this many elements at a time, so that the temporaries stay small whatever the size of the weight.
constexpr int64_t kChunk = 1 << 20;

}  // namespace

StoredWeight StoredWeight::Slice(int64_t start, int64_t end) const {
  return {value.detach().view(-1).slice(0, start, end),
          remainder.defined() ? remainder.view(-1).slice(0, start, end) : remainder};
}

void StoredWeight::CopyTo(const at::Tensor& destination) const {
  if (!remainder.defined()) {
    destination.copy_(value.detach().view(destination.sizes()));
    return;
  }
  for (int64_t start = 0; start < value.numel(); start += kChunk) {
    const StoredWeight chunk = Slice(start, start + kChunk);
    const at::Tensor bits =
        chunk.value.view(at::kShort).to(chunk.remainder.device()).to(at::kInt).mul_(1 << 16).add_(chunk.remainder);
    destination.view(-1).slice(0, start, start + kChunk).copy_(bits.view(at::kFloat));
  }
}

void StoredWeight::Set(const at::Tensor& source) const {
  if (!remainder.defined()) {
    value.copy_(source);
    return;
  }
  const at::Tensor flat = source.detach().reshape(-1);
  for (int64_t start = 0; start < value.numel(); start += kChunk) {
    const StoredWeight chunk = Slice(start, start + kChunk);
    const at::Tensor masters = flat.slice(0, start, start + kChunk).to(remainder.device(), at::kFloat);
    const at::Tensor bits = masters.masked_fill(masters.isnan(), NAN).view(at::kInt);
    chunk.remainder.copy_(bits);
    chunk.value.view(at::kShort).copy_(bits.add_(0x8000).bitwise_right_shift_(16));
  }
}

}  // namespace sluice
